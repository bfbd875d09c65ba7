"""How much longer each session has waited than it would have in order of arrival.

Pauses move waiting from short responses to long ones. Unchecked, a task that writes long responses
round after round bears everybody's waiting. In order of arrival every round waits about equally
long, and the mean wait hardly depends on the order. So a session's *debt* is what its rounds have
waited, pauses included, less the mean wait for each of them.
"""

from collections import OrderedDict

MEAN_ROUNDS = 100
"""The mean wait follows about this many of the latest rounds."""
MAX_SESSIONS = 4096
"""Beyond this many, the debt of the session that was away longest is forgotten."""
MAX_CREDIT_MS = 60_000
"""A session that waits less than the mean earns credit, which later pauses use up. It keeps this
much at most."""


class Debts:
    def __init__(self) -> None:
        self._mean_wait_ms = 0.0
        self._queued_at_ms: dict[str, float] = {}
        self._waited_ms: dict[str, float] = {}
        self._by_session: OrderedDict[str, float] = OrderedDict()

    def on_queued(self, request_id: str, now_ms: float) -> None:
        self._queued_at_ms[request_id] = now_ms

    def on_dequeued(self, request_id: str, now_ms: float) -> None:
        self._waited_ms[request_id] = self._wait_ms(request_id, now_ms)
        self._queued_at_ms.pop(request_id, None)

    def on_finish(self, request_id: str, session: str | None, now_ms: float) -> None:
        if session:
            self._by_session[session] = max(-MAX_CREDIT_MS, self.of(request_id, session, now_ms))
            self._by_session.move_to_end(session)
            if len(self._by_session) > MAX_SESSIONS:
                self._by_session.popitem(last=False)
        self.on_dequeued(request_id, now_ms)
        self._mean_wait_ms += (self._waited_ms.pop(request_id) - self._mean_wait_ms) / MEAN_ROUNDS

    def of(self, request_id: str, session: str | None, now_ms: float) -> float:
        """The session's debt in milliseconds, if this round of it waited no longer."""
        before_ms = self._by_session.get(session or "", 0.0)
        return before_ms + self._wait_ms(request_id, now_ms) - self._mean_wait_ms

    def _wait_ms(self, request_id: str, now_ms: float) -> float:
        queued_at_ms = self._queued_at_ms.get(request_id, now_ms)
        return self._waited_ms.get(request_id, 0.0) + now_ms - queued_at_ms
