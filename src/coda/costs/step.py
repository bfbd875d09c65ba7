"""How long any step takes: decodes, drafts and prefills together. The simulator advances by it.

`decoding` holds the context length of each decoding request, `drafts` the number of drafts that
each of them verifies (or nothing), and `prefills` pairs of new tokens and context.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import hypot
from operator import mul

from coda.costs.curve import Curve
from coda.costs.decode import DraftingCosts, variation
from coda.costs.operators import attended_pairs
from coda.costs.state import PrefillCosts

Prefills = Sequence[tuple[int, int]]

FA2_TILE = 64
"""FlashAttention 2 computes this many queries of a head at once, however few of them are real."""
FA2_MIXED_PENALTY = 0.69
"""FlashAttention 2 cuts every context at the same places, so short ones leave processors idle. With
this `DecodeCosts.mixed_penalty`, the paper's median batch takes 26% longer, as it found."""
TYPICAL_DRAFTS = 4
"""Where `StepCosts.decode` takes the slope of attention's time by drafts."""


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionCosts:
    """Of all layers of one kind together. A pair is a query and a token that it attends to."""

    row_ms: float
    read_ms: float
    """For each token of context, however many queries the request has."""
    pair_ms: float
    prefill_pair_ms: float
    expand_ms: float
    """For each token of a prefill's context, where latent KV is expanded first."""
    reach: int | None
    serial_factor: float
    """The GPU's processors for each head: how much longer a row takes if a head gets only one."""
    shared_tokens: int = 0
    """The prefix that all decoding requests share, if the kernel reads it only once a step."""

    def reached(self, lengths: Sequence[int]) -> Sequence[int]:
        reach = self.reach
        return lengths if reach is None else [n if n < reach else reach for n in lengths]

    def decode_ms(self, lengths: Sequence[int], drafts: Sequence[int]) -> float:
        """By a kernel that divides its work evenly, and reads KV once for all of a row's heads."""
        lengths = self.reached(lengths)
        tokens = sum(lengths)
        pairs = tokens + sum(map(mul, lengths, drafts))
        if self.shared_tokens and self.reach is None:
            tokens -= (len(lengths) - 1) * min(self.shared_tokens, *lengths)
        return len(lengths) * self.row_ms + hypot(tokens * self.read_ms, pairs * self.pair_ms)

    def prefill_ms(self, new: int, context: int) -> float:
        read_ms = min(context, self.reach or context) * self.read_ms
        compute_ms = attended_pairs(new, context, self.reach) * self.prefill_pair_ms
        return hypot(read_ms, compute_ms) + context * self.expand_ms

    def unsplit_ms(self, lengths: Sequence[int], prefills: Prefills) -> float:
        """By FlashAttention 2, once any row has several queries. One processor then walks the whole
        context for each head of each row, so the longest row can outlast all the other work.
        """
        lengths = self.reached(lengths)
        pairs = FA2_TILE * sum(lengths) + sum(
            attended_pairs(new + -new % FA2_TILE, context, self.reach) for new, context in prefills
        )
        longest = max((*lengths, *self.reached([new + context for new, context in prefills])))
        return self.prefill_pair_ms * max(pairs, FA2_TILE * longest * self.serial_factor)


@dataclass(frozen=True, slots=True, kw_only=True)
class StepCosts:
    """From a model's operators. `coda.costs.estimate` makes it."""

    tokens: Curve
    """The pass through the weights, by the step's tokens. More tokens wake more experts."""
    positions: Curve
    """Logits, sampling and recurrent states, by the number of positions that are sampled."""
    prefill_token_ms: float
    """What attention and recurrent layers add for each token of a prefill, whatever its context."""
    attention: tuple[AttentionCosts, ...]
    host_ms: float
    """The least that a step takes if its rows differ in size, so that no full CUDA graph fits."""
    fa2_decodes: bool
    """Whether FlashAttention 2 computes the decoding rows. Any other kernel divides work evenly."""
    fa2_prefills: bool

    def step_ms(
        self, decoding: Sequence[int], prefills: Prefills = (), drafts: Sequence[int] = ()
    ) -> float:
        num_drafts = sum(drafts)
        positions = len(decoding) + num_drafts
        new = sum(new for new, _ in prefills) if prefills else 0
        time_ms = self.tokens(positions + new) + self.positions(positions + len(prefills))
        time_ms += new * self.prefill_token_ms
        for layers in self.attention:
            if self.fa2_decodes and (prefills or num_drafts):
                time_ms += layers.unsplit_ms(decoding, prefills)
                continue
            if decoding:
                decode_ms = layers.decode_ms(decoding, drafts)
                if self.fa2_decodes and layers.reach is None:
                    decode_ms *= 1 + FA2_MIXED_PENALTY * variation(decoding)
                time_ms += decode_ms
            if prefills and self.fa2_prefills:
                time_ms += layers.unsplit_ms((), prefills)
            elif prefills:
                time_ms += sum(layers.prefill_ms(*prefill) for prefill in prefills)
        is_uniform = not prefills and (not num_drafts or min(drafts) == max(drafts))
        return time_ms if is_uniform else max(time_ms, self.host_ms)

    def with_balanced_kernel(self, shared_tokens: int = 0) -> "StepCosts":
        """Coda's kernel is credited with the stock kernel's speed on equal lengths, and with
        reading the prefix that the requests share only once.
        """
        attention = tuple(replace(layers, shared_tokens=shared_tokens) for layers in self.attention)
        return replace(self, fa2_decodes=False, attention=attention)

    def with_tuned_backend(self) -> "StepCosts":
        """FlashInfer in the place of FlashAttention 2, with that same credit."""
        return replace(self, fa2_decodes=False, fa2_prefills=False)

    def decode(self) -> DraftingCosts:
        """What a profile of these steps would hold, which is what a policy decides by."""
        whole = [layers for layers in self.attention if layers.reach is None]
        row_ms = sum(a.decode_ms([a.reach or 0], ()) for a in self.attention)
        sizes = self.tokens.sizes
        rows = Curve(sizes, tuple(self.tokens(n) + self.positions(n) + n * row_ms for n in sizes))
        token_ms = sum(hypot(a.read_ms, a.pair_ms) for a in whole)
        if self.fa2_decodes:
            unsplit_ms = sum(FA2_TILE * a.prefill_pair_ms for a in whole)
            extra_ms = max(0.0, unsplit_ms - token_ms)
            return DraftingCosts(rows, token_ms, FA2_MIXED_PENALTY, verify_ms_per_token=extra_ms)
        drafting_ms = sum(hypot(a.read_ms, (1 + TYPICAL_DRAFTS) * a.pair_ms) for a in whole)
        slope_ms = (drafting_ms - token_ms) / TYPICAL_DRAFTS
        return DraftingCosts(rows, token_ms, 0.0, ms_per_draft_pair=slope_ms)

    def prefill(self, chunk_tokens: int) -> PrefillCosts:
        """Likewise. A prefill runs in chunks of at most `chunk_tokens`."""
        sizes = tuple(2.0**power for power in range(18))

        def alone_ms(num_tokens: int) -> float:
            chunk = min(num_tokens, chunk_tokens)
            attention_ms = sum(layers.prefill_ms(num_tokens, 0) for layers in self.attention)
            pass_ms = self.tokens(chunk) + self.positions(1) + chunk * self.prefill_token_ms
            return pass_ms * num_tokens / chunk + attention_ms

        whole = [layers for layers in self.attention if layers.reach is None]
        return PrefillCosts(
            Curve(sizes, tuple(alone_ms(int(size)) for size in sizes)),
            ms_per_pair=sum(a.prefill_pair_ms + a.expand_ms / chunk_tokens for a in whole),
            ms_per_context_token=sum(a.read_ms + a.expand_ms for a in whole),
        )


@dataclass(frozen=True, slots=True)
class ProfiledSteps:
    """From a profile's curves, which time decodes and prefills apart."""

    decode_costs: DraftingCosts
    prefill_costs: PrefillCosts

    def step_ms(
        self, decoding: Sequence[int], prefills: Prefills = (), drafts: Sequence[int] = ()
    ) -> float:
        """Each curve includes one pass over the weights, which all rows of a step share."""
        decode, prefill = self.decode_costs, self.prefill_costs
        if not prefills:
            return decode.step_ms(decoding, drafts)
        shared_ms = min(decode.rows(1), prefill.tokens.times_ms[0])
        time_ms = decode.step_ms(decoding, drafts) if decoding else shared_ms
        return time_ms + sum(max(0.0, prefill.with_context(*each) - shared_ms) for each in prefills)
