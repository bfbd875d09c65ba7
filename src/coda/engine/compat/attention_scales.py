"""The scales that an attention layer of vLLM keeps for FP8 queries, keys and values."""

from typing import Any


def query_scale(layer: Any) -> Any:
    return layer._q_scale


def kv_scales(layer: Any) -> tuple[float, float]:
    return layer._k_scale_float, layer._v_scale_float
