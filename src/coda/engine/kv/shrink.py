"""Leaves a started engine little KV memory, so that a check can put it under pressure.

`--num-gpu-blocks-override` would do the same, but it turns off vLLM's extensible KV cache, and a
check must run on the memory that serving uses.
"""

from typing import Any

CONTEXTS = 1.25


def shrink_pool(scheduler: Any, num_tokens: int) -> None:
    """Keep room for `CONTEXTS` contexts of `num_tokens`. Call it before the first request.

    The blocks that stay are the last ones, whose addresses are the largest that a kernel meets.
    """
    layout = scheduler.coda.layout
    needed = sum(group.num_blocks(0, num_tokens) for group in layout.groups)
    kept = int(CONTEXTS * needed) + 1 + scheduler.kv_cache_manager.watermark_blocks
    if (excess := layout.pool.get_num_free_blocks() - kept) > 0:
        layout.pool.free_block_queue.popleft_n(excess)
        layout.pool.num_gpu_blocks -= excess
