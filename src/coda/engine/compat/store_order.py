"""Makes a step finish the copies to DRAM that it owes before it overwrites their GPU blocks.

vLLM's offloading connector copies a block to DRAM one step after it was computed. If the block is
given to another request meanwhile, the scheduler asks for that copy to be flushed, and the model
runner does so just before the forward pass. For most models that is early enough. But with
recurrent layers, or KV of several precisions, the runner has by then zeroed the new blocks and
copied states into them. The flush then stores zeros, or another request's state, under the old key.

The module imports vLLM only inside its functions, so that it loads on any release.
"""

from functools import cache, wraps
from typing import Any

from coda.engine.compat.patches import patch

_EXECUTORS = ("uni", "mp", "ray", "external_launcher")
"""vLLM's own. Each runs a step by calling `WorkerWrapperBase.execute_model`."""


def is_needed(kv_cache_config: Any) -> bool:
    """Whether the runner writes to new blocks before the forward pass. In doubt, it does."""
    return bool(getattr(kv_cache_config, "needs_kv_cache_zeroing", True))


def obstacle(vllm_config: Any) -> str | None:
    """Why `install` may have no effect in this engine."""
    if vllm_config.parallel_config.distributed_executor_backend in _EXECUTORS:
        return None
    return "your own --distributed-executor-backend may store this hybrid model's KV blank"


@cache
def install() -> None:
    """Flush at the very start of each step, in this process.

    The wrapper is outside the worker class and the model runner, so this holds on every platform
    and beside a user's own `--worker-cls`. The runner's own flush then finds nothing left to do.
    """
    from vllm.distributed.kv_transfer import get_kv_transfer_group
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    execute_model = WorkerWrapperBase.execute_model

    @wraps(execute_model)
    def flush_and_execute(wrapper: Any, scheduler_output: Any) -> Any:
        transfers = scheduler_output.kv_connector_metadata
        if getattr(transfers, "jobs_to_flush", None):  # Other connectors have no such list.
            get_kv_transfer_group().handle_preemptions(transfers)
        return execute_model(wrapper, scheduler_output)

    patch(WorkerWrapperBase, execute_model=flush_and_execute)
