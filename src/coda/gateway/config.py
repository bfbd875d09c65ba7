"""The gateway's settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from coda.gateway.net.files import ListFile, TextFile
from coda.settings import Routing, Slo

MIB = 2**20


class Adaptation(StrEnum):
    """The ways in which a request may be adapted to the model. Each has its file in `adapt/`."""

    INSTRUCTIONS = "instructions"
    MEDIA = "media"
    ITEMS = "items"
    TOOLS = "tools"
    SETTINGS = "settings"
    OVERFLOW = "overflow"


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    max_requests: int = 4096
    """Requests open at once, whether running or queued, for each model and class of service."""
    max_requests_by_model: Mapping[str, int] = field(default_factory=dict)
    background_per_worker: int = 4
    """Background requests at once on a worker that has no classes of its own. 0 is no limit."""
    max_body_bytes: int = 32 * MIB
    """One request's body, as sent and after inflating."""
    max_buffered_bytes: int = 256 * MIB
    """All bodies held at once. While there is room, a body is kept for a retry."""
    max_reply_bytes: int = 128 * MIB
    """One unstreamed answer, or one event of a stream."""
    max_answer_memory_bytes: int = 256 * MIB
    """All large answers and events held at once."""
    max_sessions: int = 100_000
    """How many sessions are remembered. The same limit applies to stored responses."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Timing:
    probe_interval_s: float = 1.0
    snapshot_interval_s: float = 0.25
    health_timeout_s: float = 10.0
    """How long a worker may take to answer a probe, or to accept a connection."""
    stall_timeout_s: float = 120.0
    """How long a worker that has requests may show no progress."""
    heartbeat_s: float = 5.0
    header_wait_s: float = 30.0
    """How long a stream waits for the worker's HTTP status before we send 200 and heartbeats."""
    client_timeout_s: float = 120.0
    """How long a client may take to send its body, or leave its answer unread."""
    drain_timeout_s: float = 30.0
    """How long open requests may run after SIGTERM, or on a worker that is being removed."""
    hand_over_timeout_s: float = 30.0
    """How long a draining worker may go on handing sessions over after its last request."""
    reload_interval_s: float = 1.0
    """How often watched files are read. A change applies once two reads in a row agree."""
    dns_interval_s: float = 5.0


@dataclass(frozen=True, slots=True, kw_only=True)
class HistoryConfig:
    path: Path | None = None
    """Without a file, only a few recent requests are kept, in memory."""
    days: int = 90
    max_bytes: int = 5 * 1024 * MIB


@dataclass(frozen=True, slots=True, kw_only=True)
class GatewayConfig:
    workers: Sequence[str] = ()
    worker_dns: Sequence[str] = ()
    """URLs whose host name is looked up. Each of its addresses is a worker."""
    worker_file: ListFile | None = None
    worker_ca: Path | None = None
    aliases: Sequence[str] = ()
    adaptations_off: Sequence[Adaptation] = ()
    public_url: str | None = None
    """Where clients reach the gateway, if a request's Host header does not tell."""
    overflows: Mapping[str, str] = field(default_factory=dict)
    """By model: the one that gets the requests for which it has no room."""
    host: str = "127.0.0.1"
    port: int = 8000
    routing: Routing = Routing.SESSION_LENGTH
    api_keys: Sequence[str] = field(default=(), repr=False)
    """Each key is one user. With none, everybody is let in, as one user."""
    api_key_file: ListFile | None = None
    users_file: TextFile | None = None
    admin_key: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allow_public_without_key: bool = False
    worker_key: str | None = field(default=None, repr=False)
    record: Path | None = None
    """Where to append a trace of the traffic."""
    history: HistoryConfig = HistoryConfig()
    logs_rounds: bool = False
    slo: Slo = field(default_factory=Slo)
    """Holds the SLO that rounds are judged by."""
    limits: Limits = field(default_factory=Limits)
    timing: Timing = Timing()

    @property
    def has_keys(self) -> bool:
        return bool(self.api_keys or self.api_key_file or self.users_file)
