"""What the gateway and a worker exchange.

Readers ignore unknown fields and later fields have defaults, so versions can be mixed.
"""

import msgspec

WIRE_VERSION = 1

SESSION_HEADER = "X-Session-ID"
"""The session's key, set by the gateway. vLLM carries it to the scheduler."""
MAX_SESSION_KEY_CHARS = 128

TOOLS_HEADER = "X-Coda-Tools"
"""From a replaying client: a JSON list of the tools that this round's response stands for."""
MAX_TOOLS = 32
MAX_TOOL_NAME_CHARS = 128

WORKER_KEY_VARIABLE = "CODA_WORKER_KEY"
"""Where set, a worker demands this Bearer key on every route but `/health`."""

LOG_MARK = "[coda]"
"""Sets Coda's lines apart from vLLM's in a worker's log."""

SNAPSHOT_PATH = "/coda/snapshot"
"""GET: a `Snapshot`. Unmodified vLLM answers 404."""
ROUND_ENDS_PATH = "/coda/round-ends"
"""POST: a list of `RoundEnd`."""
MAX_ROUND_ENDS = 1024


class Residency(msgspec.Struct, frozen=True, array_like=True):
    """A session's reusable prefix, as consecutive runs of tokens from the fastest tier down."""

    gpu_tokens: int = 0
    dram_tokens: int = 0
    disk_tokens: int = 0

    @property
    def num_tokens(self) -> int:
        return self.gpu_tokens + self.dram_tokens + self.disk_tokens


class Snapshot(msgspec.Struct, frozen=True, kw_only=True):
    """A worker's state between two steps. The answer waits for the running step to end."""

    version: int = WIRE_VERSION
    boot_id: str
    """Changes when the engine restarts, and its cache is gone."""
    sequence: int
    """Grows with each snapshot of one boot."""
    progress: int = 0
    """Tokens scheduled since boot, prefill included."""
    num_running: int = 0
    num_waiting: int = 0
    decode_lengths: list[int] = []
    sessions: dict[str, Residency] = {}
    """The most recently active sessions that have any prefix left, by session key."""


class RoundEnd(msgspec.Struct, frozen=True):
    """A session's response has ended. With no tools, the session now waits for a person."""

    session: str
    tools: list[str] = []
