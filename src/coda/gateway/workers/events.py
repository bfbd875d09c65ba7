"""The events that the dashboard, the metrics and the log are notified of."""

import asyncio
import logging
import time
import traceback
from collections.abc import Collection, Coroutine, Sequence
from dataclasses import dataclass

from coda import wire
from coda.gateway.workers.worker import Worker
from coda.policy.routing import Decision

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499
STALL_S = 2.0
"""A stream that has begun, and then has no output for this long, has stalled."""


@dataclass(slots=True, eq=False)
class Round:
    """A round is one request that generates tokens. It is filled in as the request proceeds.

    Times are monotonic. `user`, `model` and `tools` are untrusted text. No prompt is kept.
    """

    request_id: str
    user: str
    user_id: str
    session: str | None
    """The key that workers know it by: a digest, never the client's own id."""
    model: str
    """As the workers list it, and so from a bounded set. Empty where they list none."""
    endpoint: str
    is_stream: bool
    is_side_call: bool
    prompt_tokens: int
    """An estimate, until the worker has reported it."""
    started_at: float
    """When its body had been read. The SLO counts from here."""
    upload_s: float = 0
    """The time from its arrival until `started_at`."""
    tag: str = ""
    """See `wire.TAG_HEADER`."""
    trace_id: str | None = None
    team: str = ""
    """Untrusted text. Empty for a user who is in no team."""
    service_class: str = wire.INTERACTIVE
    """One of `wire.CLASSES`: the key's class, unless the request has lowered it."""
    decision: Decision[Worker] | None = None
    """The latest attempt's worker, and why it was chosen."""
    num_attempts: int = 0
    placed_at: float | None = None
    first_token_at: float | None = None
    """Stays None for an unstreamed answer."""
    last_output_at: float | None = None
    longest_gap_s: float = 0
    stalled_s: float = 0
    """The sum of the gaps that lasted `STALL_S` or more."""
    blocked_s: float = 0
    """How long the stream stood still because the client was not reading."""
    response_id: str | None = None
    ended_at: float | None = None
    output_tokens: int = 0
    """Grows while the answer streams."""
    is_prompt_estimated: bool = True
    is_output_estimated: bool = True
    """These two turn False at the end, if the worker has reported the count."""
    cached_tokens: int | None = None
    """None where the worker did not say."""
    client: str = "other"
    """The kind of agent, such as `claude-code`, from a fixed list."""
    loss_cause: str = ""
    """Why a part of the session's last prompt was computed again, from a fixed list. Empty if none
    was. This field and the next three are set by the time of `round_ended`.
    """
    loss_message: int | None = None
    """The number of the first message that differs from the last round's, counted from 1."""
    lost_tokens: int = 0
    lost_ms: float = 0
    """The estimated time that computing `lost_tokens` again took."""
    adaptations: Collection[str] = ()
    """The kinds of change that were made to it, so that the model could take it."""
    tools: Sequence[str] = ()
    status: int = CLIENT_LEFT
    """200 for a finished turn. A stream that broke has its error's status, whatever HTTP said."""
    failure: str = ""
    """From `ApiError.note`."""
    is_at_user_limit: bool = False
    """It was refused at its user's own limit on open requests, or daily budget."""

    def note_output(self, num_tokens: int) -> None:
        """A piece of a stream has arrived, which brings its output to `num_tokens`."""
        now = time.monotonic()
        gap_s = now - (self.last_output_at or now)
        self.output_tokens, self.last_output_at = num_tokens, now
        if gap_s > self.longest_gap_s:
            self.longest_gap_s = gap_s
        if gap_s >= STALL_S:
            self.stalled_s += gap_s


class Observer:
    """Override what you need. Calls come in order, on the event loop: never wait in one."""

    def round_started(self, round_: Round) -> None:
        """The request has been read and accepted. `round_ended` always follows."""

    def round_placed(self, round_: Round) -> None:
        """A worker has been chosen. This is called again for each retry."""

    def round_first_token(self, round_: Round) -> None:
        """The first generated output of a stream has arrived."""

    def round_ended(self, round_: Round) -> None:
        pass

    def request_refused(self, round_: Round) -> None:
        """A user's generating request was refused before it started. No other call tells of it."""

    def snapshot_taken(self, worker: Worker, snapshot: wire.Snapshot) -> None:
        pass

    def worker_added(self, worker: Worker) -> None:
        pass

    def worker_removed(self, worker: Worker) -> None:
        pass


class Observers(list[Observer]):
    def __init__(self, *observers: Observer) -> None:
        super().__init__(observers)
        self._pending: list[tuple[str, Round]] = []

    def notify_soon(self, event: str, round_: Round) -> None:
        """Notify in the event loop's next turn, so that observers never delay a request's bytes."""
        if not self._pending:
            asyncio.get_running_loop().call_soon(self._notify_pending)
        self._pending.append((event, round_))

    def _notify_pending(self) -> None:
        pending, self._pending = self._pending, []
        for event, round_ in pending:
            self.notify(event, round_)

    def notify(self, event: str, *details: object) -> None:
        """Call the method `event` of each observer. One that raises is logged and removed."""
        for observer in tuple(self):
            try:
                getattr(observer, event)(*details)
            except Exception as error:
                self.remove(observer)
                log_failure(f"{type(observer).__name__}, now switched off,", error)


def spawn(work: Coroutine[None, None, None]) -> asyncio.Task[None]:
    """Start a task that nobody awaits, and log its failure."""

    def report(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            logger.error("%r has stopped.", work, exc_info=error)

    task = asyncio.create_task(work)
    task.add_done_callback(report)
    return task


def log_failure(what: str, error: Exception) -> None:
    # The exception's message is left out: it might quote a request.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s failed with %s:\n%s", what, type(error).__name__, frames)
