"""The worker's half of `recorded.py`. vLLM's HTTP API has no field for the tokens to replay."""

from vllm.v1.worker.cpu.sampler import CPUTraceReplayState

from coda.engine.compat.patches import patch

_add_request = CPUTraceReplayState.add_request


def _add_dictated(state, slot, params):
    params.trace_decode_token_ids = (params.extra_args or {}).get("say")
    _add_request(state, slot, params)


patch(CPUTraceReplayState, add_request=_add_dictated)


class Speaker:
    """For `--worker-extension-cls`, which makes the worker import this module."""
