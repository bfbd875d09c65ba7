"""The contestants on a GPU: Coda's kernel, and its peers wherever they import and run."""

import functools

import numpy as np
import torch

from coda.kernels.gpu.attention import FP8, Decoder


def decoder_for(batch, is_fp8=False, tuning=None):
    """Planned for the batch, with the launch parameters of a worker that drafts this much."""
    pool = batch.pool
    decoder = Decoder(pool.geometry, pool.device, batch.query_len, is_fp8=is_fp8, tuning=tuning)
    decoder.plan(*batch.on_device)
    return decoder


def balanced(batch, cache=None, tuning=None):
    """One layer. The plan is made once for all of a step's layers, and is timed apart."""
    cache = batch.pool.cache if cache is None else cache
    decoder = decoder_for(batch, cache.dtype == FP8, tuning)
    table = batch.on_device[2]
    return functools.partial(decoder.run, batch.query, cache, batch.out, table, batch.scale)


def peers(batch, skipped):
    """`skipped` gains the reason for each that cannot run."""
    launches = {}
    for name, make in PEERS.items():
        if name not in skipped and (name != "flashinfer" or batch.query_len == 1):
            try:
                launch = make(batch)
                launch()
                launches[name] = launch
            except Exception as error:  # a peer may be absent, or not built for this GPU
                skipped[name] = f"{type(error).__name__}: {error}"[:200]
    return launches


def _varlen_arguments(batch):
    keys, values = batch.pool.cache.transpose(1, 2).chunk(2, dim=-1)
    starts, lengths, table = batch.on_device
    return {
        **{"q": batch.query, "k": keys, "v": values, "out": batch.out, "block_table": table},
        **{"cu_seqlens_q": starts, "max_seqlen_q": batch.query_len, "softmax_scale": batch.scale},
        **{"seqused_k": lengths, "max_seqlen_k": int(batch.lengths.max()), "causal": True},
    }


def vllm_triton(batch):
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    geometry, segments = batch.pool.geometry, 16  # as its backend sets them
    shape = (len(batch.query), geometry.num_heads, segments)
    empty = functools.partial(torch.empty, dtype=torch.float32, device=batch.pool.device)
    return functools.partial(
        unified_attention,
        **_varlen_arguments(batch),
        **dict.fromkeys(["q_descale", "k_descale", "v_descale"]),
        window_size=(-1, -1),
        softcap=0,
        seq_threshold_3D=128 // geometry.num_kv_heads,
        num_par_softmax_segments=segments,
        softmax_segm_output=empty(*shape, geometry.head_size),
        softmax_segm_max=empty(shape),
        softmax_segm_expsum=empty(shape),
    )


def _flash_attention(batch):
    from vllm.v1.attention.backends.fa_utils import flash_attn_varlen_func, get_flash_attn_version

    version = get_flash_attn_version(head_size=batch.pool.geometry.head_size)
    return functools.partial(flash_attn_varlen_func, **_varlen_arguments(batch), fa_version=version)


def _flashinfer(batch):
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    pool, geometry = batch.pool, batch.pool.geometry
    counts = -(-batch.lengths // geometry.block_size)
    pages = (
        np.cumsum([0, *counts]),
        batch.table[np.arange(counts.max()) < counts[:, None]],
        (batch.lengths - 1) % geometry.block_size + 1,
    )
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=pool.device)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
    wrapper.plan(
        *(torch.tensor(a, dtype=torch.int32, device=pool.device) for a in pages),
        *(geometry.num_heads, geometry.num_kv_heads, geometry.head_size, geometry.block_size),
        q_data_type=pool.dtype,
        kv_data_type=pool.dtype,
    )
    cache = pool.cache.transpose(1, 2).chunk(2, dim=-1)
    return functools.partial(wrapper.run, batch.query, cache, out=batch.out)


PEERS = {"vllm triton": vllm_triton, "flashattention": _flash_attention, "flashinfer": _flashinfer}
