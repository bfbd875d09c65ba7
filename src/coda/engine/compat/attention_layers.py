"""Changes the attention backend of a layer that vLLM has already built."""

from typing import Any


def use_backend(layer: Any, backend: Any) -> None:
    """`backend` is a subclass of the layer's own, whose implementation adds no state.

    It relies on vLLM asking the layer for its backend anew when it builds the attention groups,
    which is after it has begun to measure the free memory.
    """
    layer.attn_backend, layer.impl.__class__ = backend, backend.get_impl_cls()
