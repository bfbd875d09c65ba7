# Prometheus rules for Coda's gateway. docs/runbook.md has a section for each alert, by its name.
groups:
  - name: coda
    rules:
      - alert: CodaGatewayDown
        expr: absent(coda_gateway_open_requests)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Coda gateway can be scraped.

      - alert: CodaNoWorker
        expr: coda_gateway_open_requests unless ignoring (worker) coda_gateway_worker_up == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Gateway {{ $labels.instance }} has no worker in service.

      # A refusal at a limit of the user's own is no failure of the service.
      - alert: CodaRequestsFailing
        expr: |
          (sum by (job) (rate(coda_gateway_requests_total{status=~"429|5.."}[5m]))
            - sum by (job) (rate(coda_gateway_limited_requests_total{limit=~"daily_tokens|user_requests"}[5m])))
            / sum by (job) (rate(coda_gateway_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are refused or fail."

      - alert: CodaStreamsBreaking
        expr: |
          sum by (job) (rate(coda_gateway_broken_streams_total[5m]))
            / sum by (job) (rate(coda_gateway_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests end with an error in mid-stream."

      - alert: CodaSloLow
        expr: |
          sum by (job) (increase(coda_gateway_slo_requests_total{outcome="met"}[10m]))
            / (sum by (job) (increase(coda_gateway_slo_requests_total[10m])) >= 20) < 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Only {{ $value | humanizePercentage }} of requests meet the SLO.

      - alert: CodaPrefixesLost
        expr: |
          sum by (job, cause) (increase(coda_gateway_lost_tokens_total{cause!="compaction"}[15m]))
            / on (job) group_left ()
          (sum by (job) (increase(coda_gateway_prompt_tokens_total[15m])) >= 1000000) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of prompt tokens are computed again: {{ $labels.cause }}."

      - alert: CodaRequestStarving
        expr: coda_gateway_longest_wait_seconds > 300
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A request has waited {{ $value | humanizeDuration }} for its first token.

      - alert: CodaWorkerDown
        expr: coda_gateway_worker_up == 0 and coda_gateway_worker_draining == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} is out of service.

      - alert: CodaWorkerFlapping
        expr: increase(coda_gateway_worker_ejections_total[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} keeps dropping out of service.

      - alert: CodaWorkerLagging
        expr: |
          sum by (job, worker) (increase(coda_gateway_worker_slo_requests_total{outcome="met"}[15m]))
            / (sum by (job, worker) (increase(coda_gateway_worker_slo_requests_total[15m])) >= 50)
          < on (job) group_left
          sum by (job) (increase(coda_gateway_slo_requests_total{outcome="met"}[15m]))
            / sum by (job) (increase(coda_gateway_slo_requests_total[15m])) - 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} meets the SLO far less often than the fleet.

      - alert: CodaPartOff
        expr: coda_gateway_worker_part_off{part!="policies"}
        labels: {severity: warning}
        annotations:
          summary: The part {{ $labels.part }} of Coda is off on {{ $labels.worker }}.

      - alert: CodaPolicyFailed
        expr: coda_gateway_worker_info{mode="stepped-aside"}
        labels: {severity: warning}
        annotations:
          summary: A policy has failed on {{ $labels.worker }}, which serves on as stock vLLM.

      - alert: CodaHistoryFailing
        expr: coda_gateway_history_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The gateway {{ $labels.instance }} is not writing its history.
