# For `promtool test rules`. Each case lists all that fires, so the other rules must stay quiet.
rule_files: [../../deploy/monitoring/alerts.yml]
tests:
  - name: a healthy fleet, with one worker drained
    interval: 1m
    input_series:
      - {series: coda_gateway_open_requests, values: 5x60}
      - {series: coda_gateway_longest_wait_seconds, values: 20x60}
      - {series: coda_gateway_history_failing, values: 0x37 1x22}
      - {series: 'coda_gateway_worker_up{worker="a"}', values: 1x60}
      - {series: 'coda_gateway_worker_up{worker="b"}', values: 0x60}
      - {series: 'coda_gateway_worker_draining{worker="a"}', values: 0x60}
      - {series: 'coda_gateway_worker_draining{worker="b"}', values: 1x60}
      - {series: 'coda_gateway_worker_ejections_total{worker="a"}', values: 7x20 8x40}
      - {series: 'coda_gateway_worker_info{worker="a",mode="observing"}', values: 1x60}
      - {series: 'coda_gateway_requests_total{status="200"}', values: 0+100x60}
      - {series: 'coda_gateway_requests_total{status="499"}', values: 0+20x60}
      - {series: 'coda_gateway_requests_total{status="502"}', values: 0+1x60}
      - {series: 'coda_gateway_requests_total{status="429"}', values: 0+30x60}
      - {series: 'coda_gateway_limited_requests_total{limit="daily_tokens"}', values: 0+30x60}
      - {series: coda_gateway_broken_streams_total, values: 0+1x60}
      - {series: coda_gateway_prompt_tokens_total, values: 0+100000x60}
      - {series: 'coda_gateway_lost_tokens_total{cause="compaction"}', values: 0+30000x60}
      - {series: 'coda_gateway_lost_tokens_total{cause="evicted"}', values: 0+5000x60}
      - {series: 'coda_gateway_slo_requests_total{outcome="met"}', values: 0+95x60}
      - {series: 'coda_gateway_slo_requests_total{outcome="missed"}', values: 0+5x60}
      - {series: 'coda_gateway_worker_slo_requests_total{worker="a",outcome="met"}', values: 0+8x60}
      - {series: 'coda_gateway_worker_slo_requests_total{worker="a",outcome="missed"}', values: 0+2x60}
    promql_expr_test:
      - {expr: &firing 'count by (alertname, worker) (ALERTS{alertstate="firing"})', eval_time: 40m}

  - name: too few requests to judge by
    interval: 1m
    input_series:
      - {series: coda_gateway_open_requests, values: 0x60}
      - {series: 'coda_gateway_worker_up{worker="a"}', values: 1x60}
      - {series: 'coda_gateway_slo_requests_total{outcome="met"}', values: 0x60}
      - {series: 'coda_gateway_slo_requests_total{outcome="missed"}', values: 0+1x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 40m}

  - name: no gateway
    interval: 1m
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="CodaGatewayDown"}', value: 1}]

  - name: a gateway that has found no worker
    interval: 1m
    input_series:
      - {series: coda_gateway_open_requests, values: 0x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="CodaNoWorker"}', value: 1}]

  - name: a fleet in trouble
    interval: 1m
    input_series:
      - {series: coda_gateway_open_requests, values: 500x60}
      - {series: coda_gateway_longest_wait_seconds, values: 0+60x60}
      - {series: 'coda_gateway_worker_up{worker="a"}', values: 1x60}
      - {series: 'coda_gateway_worker_up{worker="b"}', values: 1x60}
      - {series: 'coda_gateway_worker_up{worker="c"}', values: 0x60}
      - {series: 'coda_gateway_worker_draining{worker="c"}', values: 0x60}
      - {series: 'coda_gateway_worker_ejections_total{worker="b"}', values: 0+1x60}
      - {series: 'coda_gateway_worker_info{worker="a",mode="stepped-aside"}', values: 1x60}
      - {series: 'coda_gateway_worker_part_off{worker="a",part="policies"}', values: 1x60}
      - {series: 'coda_gateway_worker_part_off{worker="b",part="disk"}', values: 1x60}
      - {series: 'coda_gateway_requests_total{status="200"}', values: 0+95x60}
      - {series: 'coda_gateway_requests_total{status="429"}', values: 0+5x60}
      - {series: 'coda_gateway_limited_requests_total{limit="daily_tokens"}', values: 0x60}
      - {series: 'coda_gateway_limited_requests_total{limit="model_requests"}', values: 0+5x60}
      - {series: coda_gateway_broken_streams_total, values: 0+5x60}
      - {series: coda_gateway_history_failing, values: 1x60}
      - {series: coda_gateway_prompt_tokens_total, values: 0+100000x60}
      - {series: 'coda_gateway_lost_tokens_total{cause="system"}', values: 0+30000x60}
      - {series: 'coda_gateway_slo_requests_total{outcome="met"}', values: 0+70x60}
      - {series: 'coda_gateway_slo_requests_total{outcome="missed"}', values: 0+30x60}
      - {series: 'coda_gateway_worker_slo_requests_total{worker="a",outcome="met"}', values: 0+60x60}
      - {series: 'coda_gateway_worker_slo_requests_total{worker="a",outcome="missed"}', values: 0+10x60}
      - {series: 'coda_gateway_worker_slo_requests_total{worker="b",outcome="met"}', values: 0+10x60}
      - {series: 'coda_gateway_worker_slo_requests_total{worker="b",outcome="missed"}', values: 0+20x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="CodaRequestsFailing"}', value: 1}
          - {labels: '{alertname="CodaStreamsBreaking"}', value: 1}
          - {labels: '{alertname="CodaSloLow"}', value: 1}
          - {labels: '{alertname="CodaPrefixesLost"}', value: 1}
          - {labels: '{alertname="CodaRequestStarving"}', value: 1}
          - {labels: '{alertname="CodaWorkerDown",worker="c"}', value: 1}
          - {labels: '{alertname="CodaWorkerFlapping",worker="b"}', value: 1}
          - {labels: '{alertname="CodaWorkerLagging",worker="b"}', value: 1}
          - {labels: '{alertname="CodaPartOff",worker="b"}', value: 1}
          - {labels: '{alertname="CodaPolicyFailed",worker="a"}', value: 1}
          - {labels: '{alertname="CodaHistoryFailing"}', value: 1}
