"""What a server's own Prometheus counters say about a run. They count other clients too."""

from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from coda.bench.metrics import CacheCounts
from coda.wire import TIERS, tier_of

_HITS = "vllm:prompt_tokens_cached_by_source_total"
_LOOKUPS = "vllm:prefix_cache_queries_total"
_GENERATED = "vllm:generation_tokens_total"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
_DRAFTED_STEPS = "vllm:spec_decode_num_drafts_total"
_METRICS = (_HITS, _LOOKUPS, _GENERATED, _ACCEPTED, _DRAFTED_STEPS)

Counters = dict[str, float]
"""Summed over workers. Cache hits are under their tier's name, and the rest under the metric's."""


def parse(exposition: str) -> Counters:
    wanted = "\n".join(line for line in exposition.splitlines() if line.startswith(_METRICS))
    counters: Counters = defaultdict(float)
    for family in text_string_to_metric_families(wanted):
        for sample in family.samples:
            if sample.name == _HITS:
                counters[tier_of(sample.labels.get("source", ""))] += sample.value
            elif sample.name in _METRICS:
                counters[sample.name] += sample.value
    return counters


def growth(before: Counters | None, after: Counters | None) -> Counters:
    """Empty if either reading is missing, or if a worker restarted and its counters with it."""
    if before is None or after is None:
        return {}
    grown = {name: count - before.get(name, 0) for name, count in after.items()}
    return grown if all(count >= 0 for count in grown.values()) else {}


def cache_counts(grown: Counters) -> CacheCounts | None:
    hits = {name: count for name, count in grown.items() if name not in _METRICS}
    if not hits:
        return None
    known = {tier: tokens for tier, tokens in hits.items() if tokens or tier in TIERS}
    return CacheCounts(grown.get(_LOOKUPS, 0), known)


def tokens_per_step(grown: Counters) -> float | None:
    """The mean number of tokens that a request gains from a step that gives it any.

    Each such step yields one token besides its accepted drafts. vLLM's own "acceptance length"
    is higher, because it leaves out the steps that had no draft.
    """
    if not (generated := grown.get(_GENERATED)):
        return None
    # Drafts that were accepted beyond a response's end count as accepted but not as generated.
    num_steps = max(generated - grown.get(_ACCEPTED, 0), grown.get(_DRAFTED_STEPS, 0))
    return generated / num_steps if num_steps > 0 else None
