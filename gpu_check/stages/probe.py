"""For `--worker-extension-cls`: says what an engine really did, through `/collective_rpc`.

vLLM imports it in the model's process. With one GPU, the scheduler runs there too.
"""

from collections import Counter
from functools import wraps
from itertools import chain

import torch
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from coda.engine.config import configuration

_calls: Counter[str] = Counter()


def _count(name: str, owner: type, method: str) -> None:
    original = getattr(owner, method)

    @wraps(original)
    def counted(*args, **kwargs):
        _calls[name] += 1
        return original(*args, **kwargs)

    setattr(owner, method, counted)


_count("graph_replays", torch.cuda.CUDAGraph, "replay")
_count("full_graph_steps", CudaGraphManager, "run_fullgraph")
_count("asynchronous_steps", AsyncScheduler, "_update_after_schedule")


class Probe:
    def probed_calls(self) -> dict[str, int]:
        return dict(_calls)

    def probed_configuration(self) -> dict[str, str]:
        """What a profile for this engine must name."""
        return configuration(self.vllm_config)

    def probed_engine(self) -> dict[str, object]:
        config, groups = self.vllm_config, chain.from_iterable(self.model_runner.attn_groups)
        return {
            "attention": sorted({type(group.get_metadata_builder()).__name__ for group in groups}),
            "block_size": config.cache_config.block_size,
            "dtype": str(config.model_config.dtype),
            "compilation": config.compilation_config.mode.name,
            "graphs": config.compilation_config.cudagraph_mode.name,
        }
