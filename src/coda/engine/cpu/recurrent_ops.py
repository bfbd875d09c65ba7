"""The gated delta rule, a token at a time in float32.

A row's state lies in the KV cache at its slot, and is updated in place.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d import causal_conv1d_fn_cpu
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name


def gated_delta(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType
) -> None:
    """In place of `cpu_gdn_attention_core`, whose kernels take only bfloat16."""
    context = get_forward_context()
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    step = context.attn_metadata and context.attn_metadata[layer.prefix]
    if not (step and step.num_actual_tokens):
        return
    num_rows = step.num_decodes + step.num_prefills
    starts = step.non_spec_query_start_loc[: num_rows + 1]
    slots = step.non_spec_state_indices_tensor[:num_rows]
    resumes = torch.ones(num_rows, dtype=torch.bool)
    if step.num_prefills:
        resumes[step.num_decodes :] = step.has_initial_state[step.num_decodes : num_rows]
    windows, states = layer.kv_cache[:2]
    convolved = causal_conv1d_fn_cpu(
        mixed_qkv.T,
        layer.conv1d.weight.squeeze(1),
        layer.conv1d.bias,
        windows if is_conv_state_dim_first() else windows.transpose(1, 2),
        *(starts, slots, resumes, layer.activation),
    )
    query, key, value = (t[0].float() for t in layer.rearrange_mixed_qkv(convolved.T))
    query, key = (_unit_rows(t, value.shape[1]) for t in (query, key))
    query = query * key.shape[-1] ** -0.5
    decay = (-layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias)).exp()
    rate = b.float().sigmoid()
    rows = zip(slots.tolist(), resumes.tolist(), pairwise(starts.tolist()), strict=True)
    for slot, resumed, (start, end) in rows:
        state = states[slot].float() if resumed else torch.zeros(states.shape[1:])
        for t in range(start, end):  # The state is [heads, value size, key size].
            state *= decay[t, :, None, None]
            error = value[t, :, :, None] - state @ key[t, :, :, None]
            state.addcmul_(error * rate[t, :, None, None], key[t, :, None, :])
            core_attn_out[t] = (state @ query[t, :, :, None]).squeeze(-1)
        states[slot] = state


def _unit_rows(heads: Tensor, num_heads: int) -> Tensor:
    unit = heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return unit.repeat_interleave(num_heads // heads.shape[1], 1)
