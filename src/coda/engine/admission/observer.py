"""Counts the admissions that an observing worker's policy would have made otherwise."""

from collections import Counter

from vllm.v1.request import Request

from coda.engine.admission.frontier import Frontier


class Observer:
    """Each admission is judged once, in the state that vLLM's own decisions have led to."""

    def __init__(self, counts: Counter[str], frontier: Frontier) -> None:
        self._counts, self._frontier = counts, frontier
        self._verdicts: dict[str, dict[str, int]] = {}

    def consider(self, head: Request, winner: str | None) -> None:
        """vLLM is about to try `head`, and the policy would try `winner`, or nobody."""
        prefix = self._frontier.prefix(head)
        self._verdicts[head.request_id] = {
            "admissions": 1,
            "admissions_changed": int(winner not in (None, head.request_id)),
            "admissions_delayed": int(winner is None),
            "prefill_tokens": head.num_tokens - prefix.gpu,
            "prefill_tokens_restorable": prefix.dram + prefix.peer + prefix.disk,
        }

    def on_admitted(self, request_id: str) -> None:
        self._counts.update(self._verdicts.pop(request_id, {}))

    def forget(self, request_id: str) -> None:
        self._verdicts.pop(request_id, None)
