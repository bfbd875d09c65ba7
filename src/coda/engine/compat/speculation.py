"""The patches of vLLM that speculation needs. Each imports vLLM only when it is called."""

from collections.abc import Collection
from functools import cache
from types import SimpleNamespace
from typing import Any

from coda.engine.compat.patches import patch


def keep_scopes_apart() -> None:
    """Have a GPU worker build Coda's subclass of the suffix drafter."""
    from vllm.v1.worker.gpu.spec_decode.suffix.config import SuffixSpeculatorConfig

    patch(SuffixSpeculatorConfig, speculator_class="coda.engine.drafts.gpu.ScopedSuffixSpeculator")


def rank_after(leader: Any, unwanted: Collection[Any]) -> None:
    """Make vLLM try the `unwanted` attention backends only after `leader`.

    vLLM still checks each backend against each layer, so no model loses the one that it needs.
    """
    from vllm.platforms import cuda
    from vllm.platforms.cuda import _get_backend_priorities as priorities

    def reordered(*args: Any, **kwargs: Any) -> list[Any]:
        order = priorities(*args, **kwargs)
        end = order.index(leader) + 1 if leader in order else 0
        return [*sorted(order[:end], key=unwanted.__contains__), *order[end:]]

    patch(cuda, _get_backend_priorities=reordered)


def rebuild_attention(layer: Any, backend: Any) -> None:
    """Give a built layer without a sliding window another backend, of the same KV layout.

    It relies on vLLM asking the layer for its backend anew when it builds the attention groups.
    """
    old, layer.backend, layer.attn_backend = layer.impl, backend, backend.get_class()
    layer.impl = layer.attn_backend.get_impl_cls()(
        num_heads=old.num_heads,
        head_size=old.head_size,
        scale=old.scale,
        num_kv_heads=old.num_kv_heads,
        alibi_slopes=None if old.alibi_slopes is None else old.alibi_slopes.tolist(),
        sliding_window=None,
        kv_cache_dtype=old.kv_cache_dtype,
        logits_soft_cap=old.logits_soft_cap,
        attn_type=old.attn_type,
        kv_sharing_target_layer_name=old.kv_sharing_target_layer_name,
    )


@cache
def allow_beams_of_listed_tokens() -> None:
    """Under speculation, vLLM refuses a beam search with `allowed_token_ids`.

    A beam search asks for one token at a time, so it never has a draft to verify.
    """
    from vllm.sampling_params import BeamSearchParams

    configure = BeamSearchParams.configure_logprobs

    def configure_without_drafts(beams: Any, params: Any, config: Any) -> None:
        plain = SimpleNamespace(speculative_config=None, model_config=config.model_config)
        configure(beams, params, plain)

    patch(BeamSearchParams, configure_logprobs=configure_without_drafts)


@cache
def allow_suffix_on_the_cpu() -> None:
    """vLLM's CPU runner refuses all speculation. `cpu/runner.py` adds the suffix method to it."""
    from vllm.config import VllmConfig

    unsupported = VllmConfig._get_standalone_cpu_model_runner_unsupported_features

    def still_unsupported(config: Any) -> list[str]:
        features, drafter = unsupported(config), config.speculative_config
        if drafter and drafter.method == "suffix" and not config.model_config.return_sampling_mask:
            return [feature for feature in features if feature != "speculative decoding"]
        return list(features)

    patch(VllmConfig, _get_standalone_cpu_model_runner_unsupported_features=still_unsupported)


def state_columns(model_state: Any) -> Any:
    """By slot, the column of the block table in which the CPU runner seeks a recurrent state.

    None without prefix caching, when that is always the first column.
    """
    return model_state._mamba_state_idx if model_state.prefix_caching else None
