"""The scales that an attention layer of vLLM keeps for FP8 queries, keys and values."""

from typing import Any


def query_scale(layer: Any) -> Any:
    return layer._q_scale


def kv_scales(layer: Any) -> tuple[float, float]:
    return layer._k_scale_float, layer._v_scale_float


def scale_tensors(layer: Any) -> tuple[Any, Any, Any]:
    """The query's, key's and value's, on the device: one number each, or one for each KV head."""
    return layer._q_scale, layer._k_scale, layer._v_scale
