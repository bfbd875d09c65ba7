"""Turning an agent's log of events into rounds."""

from coda.traces.formats.base import elapsed_ms
from coda.traces.model import Round, Session, ToolCall, tool_name


class Timeline:
    """One conversation.

    Logs do not record when a request was sent. A gap therefore runs from a response's last
    output to the last input (a tool's result, a person's message) before the next response.
    """

    def __init__(self) -> None:
        self.rounds: Session = []
        self.last_input_ms: float | None = None
        self.last_output_ms: float | None = None
        self._is_compacted = False
        self._calls: dict[str, tuple[ToolCall, float | None]] = {}

    def begin_round(self) -> Round:
        if self.rounds:
            self.rounds[-1].gap_ms = elapsed_ms(self.last_output_ms, self.last_input_ms)
        self.rounds.append(Round(0, 0, (), after_compaction=self._is_compacted))
        self._is_compacted = False
        return self.rounds[-1]

    def drop_round(self) -> None:
        """Forgets the round in progress, whose size the log never gave."""
        self._is_compacted |= self.rounds.pop().after_compaction

    def add_call(self, call_id: str, name: str, at_ms: float | None) -> None:
        if call_id and call_id in self._calls:
            return
        call = ToolCall(tool_name(name))
        self.rounds[-1].tools = (*(self.rounds[-1].tools or ()), call)
        self._calls[call_id] = (call, at_ms)

    def add_result(self, call_id: str, at_ms: float | None) -> None:
        if call_id in self._calls:
            call, called_ms = self._calls.pop(call_id)
            call.ms = elapsed_ms(called_ms, at_ms)

    def compact(self) -> None:
        self._is_compacted = True
