"""What the history keeps of one request."""

import msgspec

from coda import wire
from coda.gateway.workers.events import STALL_S

OPEN = 0
"""The status of a request that has not ended."""
CUT_OFF = -1
"""The status given, on reading, to an open request that another run of the gateway wrote."""
REFUSALS = (429, 503)
STOCK = "stock vLLM"
ID_TIME_SHIFT = 20
SEARCHED_FIELDS = ("request_id", "response_id", "trace_id", "user", "team", "session", "worker")


class Record(msgspec.Struct, kw_only=True, gc=False):
    """Each field is a column of the table `requests`. Names are other people's text."""

    id: int
    """`arrived_ms`, shifted left by `ID_TIME_SHIFT`, plus a serial number. So ids sort by time."""
    run: int = 0
    """A random number for each start of a gateway."""
    arrived_ms: int = 0
    """Since the Unix epoch."""
    request_id: str = ""
    response_id: str | None = None
    trace_id: str | None = None
    user_id: str = ""
    user: str = ""
    team: str = ""
    service_class: str = wire.INTERACTIVE
    client: str = ""
    session: str | None = None
    is_side_call: bool = False
    model: str = ""
    endpoint: str = ""
    is_stream: bool = False
    status: int = OPEN
    failure: str = ""
    """Why the gateway refused or failed it."""
    worker: str = ""
    preset: str = ""
    """What the worker ran at the time: a preset, or `STOCK`. Empty if that is not known."""
    mode: str = ""
    reason: str = ""
    """Why routing chose the worker."""
    worker_load: int = 0
    """The other requests that the worker had then."""
    num_attempts: int = 0
    duration_ms: int = 0
    """From its arrival to its last token."""
    parts_ms: dict[str, int] = {}
    """Where that time went, in the order of events. The parts add up to `duration_ms`."""
    waiting_for: str = ""
    """While it is open and has no token: the cause that its worker last reported."""
    first_token_ms: int | None = None
    """From the end of its body. None for an unstreamed request."""
    allowed_first_token_ms: int = 0
    allowed_ms_per_token: float = 0
    met_slo: bool | None = None
    longest_gap_ms: int = 0
    num_pauses: int = 0
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    reused_tokens: dict[str, int] = {}
    """`cached_tokens` by tier."""
    output_tokens: int = 0
    is_prompt_estimated: bool = False
    is_output_estimated: bool = False
    gpu_ms: float | None = None
    """None if the worker gave no account of the request, as stock vLLM does not."""
    loss_cause: str = ""
    loss_message: int | None = None
    lost_tokens: int = 0
    lost_ms: int = 0
    adaptations: list[str] = []
    tools: list[str] = []
    task_ms: int | None = None
    """If it ends a task: the sum of the durations of the task's requests."""
    task_rounds: int | None = None

    def matches(self, text: str) -> bool:
        return text == str(self.status) or any(
            text in (getattr(self, name) or "") for name in SEARCHED_FIELDS
        )

    @property
    def ended_ms(self) -> int:
        return self.arrived_ms + self.duration_ms

    @property
    def used_prompt_tokens(self) -> int:
        """As in vLLM's own counters, a prompt counts once it has led to a token."""
        return self.prompt_tokens if self.output_tokens else 0

    @property
    def has_stalled(self) -> bool:
        return max(self.longest_gap_ms, self.parts_ms.get("paused", 0)) >= STALL_S * 1000

    @property
    def has_failed(self) -> bool:
        return self.status >= 400 and self.status != 499

    @property
    def is_notable(self) -> bool:
        """Background requests are meant to be paused, and would crowd the others out of a list."""
        has_stalled = self.has_stalled and self.service_class == wire.INTERACTIVE
        return self.met_slo is False or self.has_failed or has_stalled


def mark_cut_off(records: list[Record], run: int | None) -> None:
    """Only the gateway's own `run` can vouch that a request is still open."""
    for record in records:
        if record.status == OPEN and record.run != run:
            record.status = CUT_OFF
