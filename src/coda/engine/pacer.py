"""Divides each step's prefill among requests, within what the running responses can afford."""

from collections.abc import Sequence

from vllm.v1.request import Request

from coda.costs.state import PrefillCosts
from coda.policy.pacing import Pacing, Stream
from coda.settings import Policy

ADMISSION_TOKENS = 16
"""Left unplanned, since vLLM admits nobody in a step whose tokens are all given out."""
MIN_CHUNK_TOKENS = 16
MAX_YIELD_MS = 30_000
"""A late prefill yields to those that are on time for this long, and then goes first."""


class Pacer:
    def __init__(self, policy: Policy, costs: PrefillCosts) -> None:
        self._policy, self._costs = policy, costs
        self._pacing = Pacing(policy.slo_tbt_ms)
        self._first_token_ms: dict[str, float | None] = {}  # None: it was late.
        self._started_ms: dict[str, float] = {}
        self._chunks: dict[str, int] = {}
        self._left_ms = 0.0

    def remove(self, request_id: str) -> None:
        self._first_token_ms.pop(request_id, None)
        self._started_ms.pop(request_id, None)

    def plan(self, running: Sequence[Request], num_tokens: int, now_ms: float) -> None:
        """Call before each step, with the tokens that its decoding rows leave."""
        streams, prefills = [], []
        for request in running:
            if request.is_prefill_chunk:
                prefills.append(request)
            elif (first_ms := self._note_first_token(request, now_ms)) is not None:
                streams.append(Stream(request.num_output_tokens - 1, now_ms - first_ms))
        self._left_ms, self._chunks = self._pacing.prefill_ms(streams), {}
        num_tokens = max(num_tokens - ADMISSION_TOKENS, (num_tokens + 1) // 2)
        for request in sorted(prefills, key=lambda r: self._urgency(r, now_ms)):
            context = request.num_computed_tokens
            wanted = min(request.num_tokens - context, num_tokens)
            chunk = self._spend(wanted, context, least=0 if self._chunks else MIN_CHUNK_TOKENS)
            self._chunks[request.request_id] = chunk
            num_tokens -= chunk

    def limit(self, request: Request, context: int, num_new: int) -> int:
        """The tokens that `request` may compute in this step, of the `num_new` that vLLM would."""
        if request.request_id in self._chunks:
            return min(num_new, self._chunks[request.request_id])
        if request.num_tokens - context <= 1:
            return num_new
        return self._spend(num_new, context, least=MIN_CHUNK_TOKENS)

    def _spend(self, wanted: int, context: int, least: int) -> int:
        cost_ms = self._costs.with_context
        ms_per_token = (cost_ms(512, context) - cost_ms(256, context)) / 256
        affordable = self._left_ms / ms_per_token
        chunk = int(min(wanted, affordable if affordable >= MIN_CHUNK_TOKENS else least))
        self._left_ms -= chunk * ms_per_token
        return chunk

    def _urgency(self, request: Request, now_ms: float) -> tuple[int, float]:
        started_ms = self._started_ms.setdefault(request.request_id, now_ms)
        context = request.num_computed_tokens
        left_ms = self._costs.with_context(request.num_tokens - context, context)
        if now_ms - started_ms >= MAX_YIELD_MS:
            return 0, started_ms
        if now_ms + left_ms <= self._deadline_ms(request):
            return 1, left_ms
        return 2, started_ms

    def _note_first_token(self, request: Request, now_ms: float) -> float | None:
        if request.request_id not in self._first_token_ms:
            is_on_time = now_ms <= self._deadline_ms(request)
            self._first_token_ms[request.request_id] = now_ms if is_on_time else None
        return self._first_token_ms[request.request_id]

    def _deadline_ms(self, request: Request) -> float:
        return float(request.arrival_time * 1e3 + self._policy.ttft_ms(request.num_prompt_tokens))
