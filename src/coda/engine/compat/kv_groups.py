"""What vLLM knows of a KV cache group. Its description of hybrid models changes most often."""

from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager


def is_plain(managers: Any) -> bool:
    """Whether all layers form one group that attends to the whole context."""
    return [type(manager) for manager in managers] == [FullAttentionManager]


def describe(config: Any, group: Any, manager: Any) -> tuple[str, bool, int]:
    """Its kind in words, whether its blocks are cached, and the most that one request holds."""
    from vllm.v1.core.single_type_kv_cache_manager import get_kv_cache_kind

    kind = get_kv_cache_kind(group.manager_config, group.distinct_specs)
    max_blocks = manager.max_allocated_blocks_per_request(
        group.manager_config, group.block_size, group.dcp_sharded, config
    )
    return kind.value.replace("_", " "), group.prefix_cacheable, max_blocks


def reads_only_the_end(manager: Any) -> bool:
    """Whether it belongs to a drafter that reads only the window before the request's end."""
    from vllm.v1.core.single_type_kv_cache_manager import DFlashSlidingWindowManager

    return isinstance(manager, DFlashSlidingWindowManager)


def state_specs(kv_cache_config: Any) -> list[tuple[Any, Any]]:
    """The shapes and types of the recurrent layers' states."""
    from vllm.v1.kv_cache_interface import MambaSpec

    specs = [spec for group in kv_cache_config.kv_cache_groups for spec in group.distinct_specs]
    return [(spec.shapes, spec.dtypes) for spec in specs if isinstance(spec, MambaSpec)]
