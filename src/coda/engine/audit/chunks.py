"""Reads the numbers in a stored chunk, to measure how far it is from another."""

from math import inf, prod
from typing import Any, NamedTuple

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import get_offloading_group_ids
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from coda.engine.compat.offloading import canonical_caches

_BYTE_TYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn}
_BYTE_TYPES["fp8_e5m2"] = torch.float8_e5m2


class Part(NamedTuple):
    """One layer's KV, or one of its recurrent states, within a chunk."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, int, int, int]
    """Blocks, heads, tokens and channels. A recurrent state counts as a single token."""
    used: tuple[slice, ...] = ()
    """Of a convolution's state, whose shape is then its own: the part that is not scratch."""

    def read(self, chunk: torch.Tensor) -> torch.Tensor:
        """A row for each token, unless the backend orders a block in a way of its own."""
        data = chunk[self.offset : self.offset + prod(self.shape) * self.dtype.itemsize]
        values = data.view(self.dtype).float().view(self.shape)
        if self.used:
            return values[0, 0][self.used].reshape(1, -1)
        return values.transpose(1, 2).flatten(2).flatten(0, 1)


def parts_by_group(worker: Any) -> dict[int, list[Part]] | None:
    """Where a chunk holds this rank's layers. It runs in the worker's process.

    None if Coda cannot read the layout: layers packed into one block, or KV quantized with scales.
    """
    offloading = get_kv_transfer_group().connector_worker
    caches, spec, config = canonical_caches(offloading), offloading.spec, offloading.kv_cache_config
    starts = [0 if spec.replicated_layout else worker.rank * spec.cpu_page_size_per_worker]
    for tensor in caches.tensors:
        starts.append(starts[-1] + tensor.page_size_bytes * spec.blocks_per_chunk)
    layers = worker.vllm_config.compilation_config.static_forward_context
    cache_dtype = worker.vllm_config.cache_config.cache_dtype
    num_drafts = worker.vllm_config.num_speculative_tokens

    parts: dict[int, list[Part]] = {}
    for index, pages in zip(get_offloading_group_ids(config), caches.group_data_refs, strict=True):
        group, found = config.kv_cache_groups[index], parts.setdefault(index, [])
        if len(pages) != len(group.layer_names):
            return None
        for name, page in zip(group.layer_names, pages, strict=True):
            cache, start = layers[name].kv_cache, starts[page.tensor_idx]
            if isinstance(cache, tuple | list):  # Recurrent states, which are views of one page.
                for state in cache:
                    offset = start + state.data_ptr() - cache[0].data_ptr()
                    found.append(_state_part(offset, state, state is cache[0], num_drafts))
                continue
            dtype = cache.dtype if cache.dtype.is_floating_point else _BYTE_TYPES.get(cache_dtype)
            if dtype is None or cache.dim() != 4:
                return None
            _, heads, tokens, channels = cache.shape  # The kernel's blocks may be smaller.
            num_blocks = page.page_size_bytes // (heads * tokens * channels * dtype.itemsize)
            shape = num_blocks * spec.blocks_per_chunk, heads, tokens, channels
            found.append(Part(start, dtype, shape))
    return parts


def _state_part(offset: int, state: torch.Tensor, is_first: bool, num_drafts: int) -> Part:
    """A layer's convolution comes first. Its state ends in a place for each draft, which keeps
    whatever a step or the block's last owner left there.
    """
    if not (num_drafts and is_first and state.dim() == 3):
        return Part(offset, state.dtype, (1, 1, 1, state[0].numel()))
    real = slice(-num_drafts)
    used = (slice(None), real) if is_conv_state_dim_first() else (real,)
    return Part(offset, state.dtype, (1, 1, state.shape[1], state.shape[2]), used)


def distance(
    parts: list[Part], stored: torch.Tensor, fresh: torch.Tensor, twin: torch.Tensor
) -> float:
    """The relative error of the chunk's worst token, as a mean over its layers.

    It is 0 for an equal chunk, 1 for a blank one, and about as much for another context's. A chunk
    that ends inside a block also holds whatever came after. So `twin` is the same context computed
    with another continuation, and only what the two fresh chunks agree on is compared.
    """
    errors = []
    for part in parts:
        right = part.read(fresh)
        counts = (right == part.read(twin)) & ((right != 0) | (twin is fresh))
        error = torch.where(counts, part.read(stored) - right, 0).norm(dim=1)
        errors.append(error / right.norm(dim=1).clamp(min=1e-30))
    return float(torch.stack(errors).mean(0).max().nan_to_num(inf, inf))
