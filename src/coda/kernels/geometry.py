"""The sizes that a layer's attention is planned for."""

from dataclasses import dataclass

MAX_DECODE_TOKENS = 16
"""A request with up to this many query tokens is decoding: it has one token and its drafts."""


@dataclass(frozen=True, slots=True)
class Geometry:
    num_heads: int
    num_kv_heads: int
    head_size: int
    block_size: int

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"{self.num_heads} heads cannot share {self.num_kv_heads} KV heads.")

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def block_shape(self) -> tuple[int, int, int]:
        """One block of the cache, in vLLM's logical order."""
        return self.num_kv_heads, self.block_size, 2 * self.head_size
