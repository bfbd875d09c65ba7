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

from coda.engine.cpu import rollback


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
    width = layer.conv1d.weight.shape[-1] - 1  # Under speculation, vLLM makes the cache wider.
    windows = (windows if is_conv_state_dim_first() else windows.transpose(1, 2))[..., :width]
    windows_before = {row: windows[slots[row]].where(resumes[row], 0) for row in rollback.trails}
    convolved = causal_conv1d_fn_cpu(
        mixed_qkv.T,
        layer.conv1d.weight.squeeze(1),
        layer.conv1d.bias,
        *(windows, starts, slots, resumes, layer.activation),
    )
    query, key, value = (t[0].float() for t in layer.rearrange_mixed_qkv(convolved.T))
    query, key = (_unit_rows(t, value.shape[1]) for t in (query, key))
    query = query * key.shape[-1] ** -0.5
    decay = (-layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias)).exp()
    rate = b.float().sigmoid()
    rows = zip(slots.tolist(), resumes.tolist(), pairwise(starts.tolist()), strict=True)
    for row, (slot, resumed, (start, end)) in enumerate(rows):
        passed = []
        state = states[slot].float() if resumed else torch.zeros(states.shape[1:])
        for t in range(start, end):  # The state is [heads, value size, key size].
            state *= decay[t, :, None, None]
            error = value[t, :, :, None] - state @ key[t, :, :, None]
            state.addcmul_(error * rate[t, :, None, None], key[t, :, None, :])
            core_attn_out[t] = (state @ query[t, :, :, None]).squeeze(-1)
            if row in rollback.trails:
                passed.append(state.clone())
        states[slot] = state
        if passed:
            inputs = torch.cat([windows_before[row], mixed_qkv[start:end].T], dim=1)
            after_each = zip(inputs[:, 1:].unfold(1, width, 1).unbind(1), passed, strict=True)
            rollback.trails[row][layer.prefix] = rollback.Trail((windows, states), [*after_each])


def _unit_rows(heads: Tensor, num_heads: int) -> Tensor:
    unit = heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return unit.repeat_interleave(num_heads // heads.shape[1], 1)
