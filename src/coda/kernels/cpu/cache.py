"""How keys and values lie in the CPU's paged cache, and the write that puts them there.

The cache is `[num_blocks, num_kv_heads, block_size, 2 * head_size]`. The memory of one head in one
block is a row of tiles, each of `TILE` tokens, in the order in which the kernel reads it:

    keys    [TILE / LANES, head_size, LANES tokens]
    values  [head_size / LANES, TILE, LANES dimensions]

So both of attention's products run down contiguous panels, with no sum across a vector's lanes.
"""

from typing import Any

import torch

from coda.kernels.cpu.native import compiled, inlined
from coda.kernels.cpu.simd import (
    BFLOAT16,
    FLOAT8,
    FLOAT16,
    FLOAT32,
    LANES,
    TILE,
    floats,
    longs,
    octets,
    shorts,
)

FP8 = torch.float8_e4m3fn
KINDS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16, FP8: FLOAT8}


def check_cache(cache: torch.Tensor) -> None:
    _, _, block_size, width = cache.shape
    if cache.dtype not in KINDS:
        raise ValueError(f"The CPU's KV cache cannot be of type {cache.dtype}.")
    if block_size % TILE or width % (2 * LANES) or cache.stride()[2:] != (width, 1):
        raise ValueError(
            f"The CPU's KV cache needs contiguous blocks of a multiple of {TILE} tokens and a head "
            f"size that is a multiple of {LANES}; got {block_size} and {width // 2}."
        )


def as_rows(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`[tokens, heads, head_size]` in `dtype` with each token contiguous, copied only if needed."""
    if tensor.dtype == dtype and tensor.stride()[1:] == (tensor.shape[2], 1):
        return tensor
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


def quantize(tensor: torch.Tensor, scale: float) -> torch.Tensor:
    """`tensor / scale` in FP8. What lies past its range would become NaN, so it saturates."""
    largest = torch.finfo(FP8).max
    return (tensor.float() / scale).clamp(-largest, largest).to(FP8)


def write_kv(
    cache: torch.Tensor, key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor
) -> None:
    """Store `key[i]` and `value[i]`, `[tokens, num_kv_heads, head_size]`, at slot `slots[i]`.

    A slot is `block * block_size + offset`. A negative one marks padding.
    """
    check_cache(cache)
    num_blocks, num_heads, block_size, width = cache.shape
    if key.shape[1:] != (num_heads, width // 2) or key.shape != value.shape:
        raise ValueError(f"Keys {key.shape} and values {value.shape} do not fit {cache.shape}.")
    key, value = as_rows(key, cache.dtype), as_rows(value, cache.dtype)
    slots = slots.long().contiguous()
    _write(
        KINDS[cache.dtype],
        (cache.data_ptr(), key.data_ptr(), value.data_ptr(), slots.data_ptr()),
        (cache.stride(0), cache.stride(1), key.stride(0), value.stride(0)),
        (min(slots.shape[0], key.shape[0]), num_blocks, num_heads, block_size, width // 2),
    )


@inlined
def lane(index: int, kind: int) -> int:
    """Where a panel keeps its column `index`. bfloat16 interleaves the panel's two halves."""
    column = index % LANES
    return 2 * (column % (LANES // 2)) + column // (LANES // 2) if kind == BFLOAT16 else column


@inlined
def _scatter(
    kind: int, cache: Any, key: Any, value: Any, slots: Any, strides: Any, sizes: Any
) -> None:
    block_stride, head_stride, key_stride, value_stride = strides
    num_tokens, num_blocks, num_heads, block_size, head_size = sizes
    for token in range(num_tokens):
        if slots[token] < 0:
            continue
        block, offset = divmod(slots[token], block_size)
        if block >= num_blocks:
            raise IndexError("A slot lies outside the KV cache.")
        t = offset % TILE
        for head in range(num_heads):
            tile = block * block_stride + head * head_stride + (offset - t) * 2 * head_size
            keys = tile + t // LANES * LANES * head_size + lane(t, kind)
            values = tile + TILE * head_size + t * LANES
            for d in range(head_size):
                cache[keys + d * LANES] = key[token * key_stride + head * head_size + d]
                cache[values + d // LANES * LANES * TILE + lane(d, kind)] = value[
                    token * value_stride + head * head_size + d
                ]


@compiled
def _write(kind: int, addresses: Any, strides: Any, sizes: Any) -> None:
    cache, key, value, slots = addresses
    if kind == FLOAT32:
        _scatter(kind, floats(cache), floats(key), floats(value), longs(slots), strides, sizes)
    elif kind == FLOAT8:
        _scatter(kind, octets(cache), octets(key), octets(value), longs(slots), strides, sizes)
    else:
        _scatter(kind, shorts(cache), shorts(key), shorts(value), longs(slots), strides, sizes)
