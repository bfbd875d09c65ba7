"""Turning an agent's log of events into rounds."""

from coda.traces.formats.base import elapsed_ms
from coda.traces.model import Round, Session, ToolCall, Trigger, tool_name
from coda.traces.source import Source


class Timeline:
    """One conversation.

    Logs do not record when a request was sent. A gap therefore runs from a response's last
    output to the last input (a tool's result, a person's message) before the next response.
    """

    def __init__(self, source: Source) -> None:
        self.rounds: Session = []
        self.last_output_ms: float | None = None
        self._last_input_ms: float | None = None
        self._developer = source.developers.owner_of(source.path)
        self._trigger: Trigger | None = None
        self._is_compacted = False
        self._calls: dict[str, tuple[ToolCall, float | None]] = {}

    def begin_round(self) -> Round:
        if self.rounds:
            self.rounds[-1].gap_ms = elapsed_ms(self.last_output_ms, self._last_input_ms)
        round_ = Round(0, 0, (), after_compaction=self._is_compacted, trigger=self._trigger)
        round_.sent_at_ms, round_.developer = self._last_input_ms, self._developer
        self.rounds.append(round_)
        self._is_compacted, self._trigger = False, None
        return round_

    def drop_round(self) -> None:
        """Forgets the round in progress, whose size the log never gave."""
        dropped = self.rounds.pop()
        self._is_compacted |= dropped.after_compaction
        if dropped.trigger is Trigger.USER_MESSAGE:
            self._trigger = dropped.trigger

    def add_message(self, at_ms: float | None, *, is_persons: bool) -> None:
        """An input other than a tool's result. The agent writes some of them itself."""
        self._last_input_ms = at_ms
        if is_persons:
            self._trigger = Trigger.USER_MESSAGE

    def add_call(self, call_id: str, name: str, at_ms: float | None) -> None:
        if call_id and call_id in self._calls:
            return
        call = ToolCall(tool_name(name))
        self.rounds[-1].tools = (*(self.rounds[-1].tools or ()), call)
        self._calls[call_id] = (call, at_ms)

    def add_result(self, call_id: str, at_ms: float | None) -> None:
        self._last_input_ms = at_ms
        self._trigger = self._trigger or Trigger.TOOL_RESULT
        if call_id in self._calls:
            call, called_ms = self._calls[call_id] if call_id else self._calls.pop(call_id)
            if call.ms is None:
                call.ms = elapsed_ms(called_ms, at_ms)

    def compact(self) -> None:
        self._is_compacted = True
