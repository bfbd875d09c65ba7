"""What the gateway and a worker exchange.

Readers ignore unknown fields and later fields have defaults, so versions can be mixed.
"""

import re

import msgspec

WIRE_VERSION = 1
"""Raise this only for a change that an older reader would misread, not for a new field."""

SESSION_HEADER = "X-Session-ID"
"""The key of a session, which is one agent's conversation. vLLM carries it to the scheduler."""
MAX_SESSION_KEY_CHARS = 128
USER_HEADER = "X-Coda-User"
"""The user's id, set by the gateway on every request that generates, and never by a client."""

# The classes of service. A person waits for an interactive request, and nobody for the other kind.
INTERACTIVE, BACKGROUND = CLASSES = ("interactive", "background")
CLASS_HEADER = "X-Coda-Class"
"""From a client, the class that it asks for. From the gateway, the class that it has granted.

A request without it is interactive, and a worker of an earlier release ignores it.
"""

TAG_HEADER = "X-Coda-Tag"
"""The gateway's own name for a request, under which the worker reports on it.

A request's id would not do: clients choose it, and the Responses API does not pass it on.
"""
MAX_TAG_CHARS = 32

SOURCE_HEADER = "X-Coda-Source"
"""From the gateway alone: the `Remote.address` of a worker that holds more of the request's KV."""
AGE_HEADER = "X-Coda-Age-Ms"
"""From the gateway alone: how long a request had waited elsewhere before it was moved here."""

TOOLS_HEADER = "X-Coda-Tools"
"""A JSON list of tool names. A client that replays a trace says what the real answer called."""
MAX_TOOLS = 32
MAX_TOOL_NAME_CHARS = 128

WORKER_KEY_VARIABLE = "CODA_WORKER_KEY"
"""If this is set, a worker demands this Bearer key on every route but `/health`."""

API_KEY_VARIABLE = "CODA_API_KEY"
ADMIN_KEY_VARIABLE = "CODA_ADMIN_KEY"
"""The Bearer key of the routes that change a running server. Without it they are off."""

LOG_MARK = "[coda]"
"""Marks Coda's lines in a worker's log."""
TEMPLATE_LOG_PREFIX = "Chat template:"
"""Begins the line that says what the model's chat template makes a worker compute again."""

SNAPSHOT_PATH = "/coda/snapshot"
"""GET: a `Snapshot`. Unmodified vLLM answers 404.

With `?seen=N`, it has the accounts of the requests that have ended since snapshot number N.
"""
ROUND_ENDS_PATH = "/coda/round-ends"
"""POST: a list of `RoundEnd`."""
MAX_ROUND_ENDS = 1024
MAX_REQUEST_ID_CHARS = 192
CONTEXT_PATH = "/coda/context"
"""POST: a session's key, as a JSON string. The answer is its `Context`, or null."""
HAND_OVER_PATH = "/coda/hand-over"
"""POST: a `HandOver`. The answer comes after the copy, and is the number of tokens now in DRAM."""
POLICY_PATH = "/coda/policy"
"""With the administrator's key. GET: a `Status`. POST: a `Switch`, answered with a `Status`."""

DRAIN_PATH = "/admin/drain"
"""A route of the gateway. GET: each worker's `DrainStatus`. POST drains `?worker=URL`, and DELETE
puts it back."""

TIERS = ("gpu", "dram", "disk")
"""Where a worker keeps KV, fastest first."""

# A worker's modes. They are plain strings, so that a reader survives one that it does not know.
ACTIVE = "active"
OBSERVING = "observing"
"""vLLM makes every decision, and Coda counts those that it would have made differently."""
STEPPED_ASIDE = "stepped-aside"
"""A policy has failed. The worker serves as stock vLLM until it is restarted."""


def tier_of(source: str) -> str:
    """The tier behind vLLM's name for the source of a cache hit."""
    return {"device": "gpu", "host": "dram", "p2p": "remote", "disk": "disk"}.get(source, "other")


def is_address(text: str) -> bool:
    """Whether it is an IPv4 address and a port. Nothing else is ever dialled or put in a header."""
    return re.fullmatch(r"(?:\d{1,3}\.){3}\d{1,3}:\d{1,5}", text, re.ASCII) is not None


def session_key(user: str, digest: str) -> str:
    return f"{user}-{digest}"


def carry_user(headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """Add the gateway's other headers to the session header.

    That is the only text that vLLM's scheduler gets. A worker calls this on a request's ASGI
    headers.
    """
    values, names = dict(headers), (SESSION_HEADER, USER_HEADER, CLASS_HEADER, TAG_HEADER)
    session, user, service_class, tag, source, age_ms = (
        values.get(name.lower().encode(), b"").decode("latin-1")
        for name in (*names, SOURCE_HEADER, AGE_HEADER)
    )
    if not user and service_class != BACKGROUND:
        return headers
    name = SESSION_HEADER.lower().encode()
    packed = session_id(session, user, service_class, tag, source, age_ms)
    return [*(header for header in headers if header[0] != name), (name, packed.encode("latin-1"))]


def session_id(
    session: str, user: str, service_class: str, tag: str = "", source: str = "", age_ms: str = ""
) -> str:
    """The value of vLLM's `Request.session_id`. Read it only through the functions below.

    The separator is a line break, which no header from the network can hold.
    """
    return f"{session}\n{user}\n{tag[:MAX_TAG_CHARS]}\n{source}\n{age_ms}\n{service_class}"


def tag_of(session_id: str | None) -> str:
    return _field(session_id, 2)[:MAX_TAG_CHARS]


def source_of(session_id: str | None) -> str:
    source = _field(session_id, 3)
    return source if source and is_address(source) else ""


def age_ms_of(session_id: str | None) -> int:
    age_ms = _field(session_id, 4)
    return int(age_ms) if age_ms.isdecimal() and len(age_ms) < 8 else 0


def _field(session_id: str | None, index: int) -> str:
    """The class is always last."""
    fields = (session_id or "").split("\n")
    return fields[index] if index < len(fields) - 1 else ""


def is_background(session_id: str | None) -> bool:
    return session_id is not None and session_id.endswith(f"\n{BACKGROUND}")


def user_of(session_id: str | None) -> str:
    """A request's user, or "" if unknown. Older gateways name it only as the key's prefix."""
    key, _, rest = (session_id or "").partition("\n")
    return rest.partition("\n")[0] or key.partition("-")[0]


def session_of(session_id: str | None) -> str | None:
    """A request's session key, or None if it has none or the key is too long."""
    key = (session_id or "").partition("\n")[0]
    return key if 0 < len(key) <= MAX_SESSION_KEY_CHARS else None


class Residency(msgspec.Struct, frozen=True, array_like=True):
    """A session's cached prefix: the first tokens on the GPU, the next in DRAM, then on disk."""

    gpu_tokens: int = 0
    dram_tokens: int = 0
    disk_tokens: int = 0


class TierUsage(msgspec.Struct, frozen=True):
    used_bytes: int = 0
    capacity_bytes: int = 0


class Wait(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where a request's time on the worker has gone, up to its first token."""

    request: str = ""
    """vLLM's id for it, cut to `MAX_REQUEST_ID_CHARS`."""
    session: str = ""
    spent_ms: dict[str, int] = {}
    """By cause: `intake`, `busy`, `memory`, `order`, `loading` and, once admitted, `prefill`."""
    cause: str = ""
    """What it is waiting for now. Empty once it has its first token, or has ended."""
    prompt_tokens: int = 0
    reused_tokens: dict[str, int] = {}
    """By where they were cached: `gpu`, `dram`, `disk`, `remote` or `other`."""
    shared_tokens: int | None = None
    """How far its tokens equal those of its session's last request here, cached or not."""
    block_size: int = 0
    """A cache hit may be cut back to a multiple of this many tokens."""
    tag: str = ""
    """From `TAG_HEADER`."""


class Account(msgspec.Struct, frozen=True, omit_defaults=True):
    """A request that has ended on the worker, whether it finished or was cancelled.

    One that asks for several choices, or has several prompts, gets an account for each.
    """

    wait: Wait
    output_tokens: int = 0
    decode_ms: int = 0
    """From its first token to its end, less `paused_ms`."""
    paused_ms: int = 0
    """From each preemption after its first token until it decoded again."""
    num_pauses: int = 0
    gpu_ms: float = 0
    """Its share of the steps that it took part in, times the worker's number of GPUs."""


class Drafts(msgspec.Struct, frozen=True):
    """A worker's speculation. A draft is a guess at a next token, which the model verifies."""

    method: str = ""
    """vLLM's name for the drafter, such as `suffix` or `mtp`."""
    max_drafts: int = 0
    """The most that a step verifies for one request."""
    verified: int = 0
    """Since boot."""
    accepted: int = 0


class Remote(msgspec.Struct, frozen=True):
    """A worker's remote tier, and the times by which routing compares it with other workers."""

    address: str = ""
    """Where other hosts fetch KV from it."""
    wait_ms_per_token: float = 0
    """The wait for KV memory, for each token of room that is lacking."""
    fetch_ms: float = 0
    """What a fetch of any length takes, behind those that are queued."""
    fetch_ms_per_token: float = 0
    prefill_ms_per_token: float = 0
    prefill_ms_per_pair: float = 0
    """Attention from one token to one earlier token."""
    bytes_per_s: int = 0
    """The rate that those times assume."""
    waited_ms: dict[str, int] = {}
    """By tag: the oldest requests that have not begun, and are not fetching their KV either."""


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
    room_tokens: int | None = None
    """Free KV memory in tokens, less what the waiting requests need. Negative in overload."""
    num_background: int | None = None
    """Of those that run or wait. None if the worker does not put interactive requests first."""
    interactive_room_tokens: int | None = None
    """As `room_tokens`, were there no background requests. None if there are none."""
    decode_lengths: list[int] = []
    tokens_per_step: float = 1.0
    """The tokens that a decoding request gained in a step, as a mean over the latest steps."""
    sessions: dict[str, Residency] = {}
    """The most recently active sessions that have any prefix left, by session key."""
    knows_sessions: bool = True
    """False if the worker does not track sessions, so that an empty `sessions` means nothing."""
    coda_version: str = ""
    preset: str = ""
    mode: str = ACTIVE
    off: list[str] = []
    """The parts of Coda that are off, from the start or after an exception."""
    host: str = ""
    """The same for workers that can load KV from each other's DRAM. Empty if this one cannot."""
    kv_format: str = ""
    """The same for workers that can use each other's KV. Empty if this one hands none over."""
    remote: Remote | None = None
    """None if the worker does not share KV with other hosts."""
    tiers: dict[str, TierUsage] = {}
    """By tier: `gpu`, `dram` and `disk`. All workers of a host report the same disk."""
    waits: list[Wait] = []
    """For the requests that have waited longest so far, and those whose wait has just ended."""
    accounts: list[Account] | None = None
    """See `SNAPSHOT_PATH`. None if the worker keeps no accounts."""
    observed: dict[str, int] = {}
    """While observing: by kind, the decisions seen and those that Coda would have changed."""
    drafts: Drafts | None = None
    """None if the worker does not speculate."""


class NoSnapshot(msgspec.Struct, frozen=True):
    """The body of a 404 from a worker that was meant to run Coda, but cannot give snapshots."""

    off: list[str] = []


class RoundEnd(msgspec.Struct, frozen=True):
    """A session's response has ended. With no tools, the session now waits for a person."""

    session: str
    tools: list[str] = []


class Context(msgspec.Struct, frozen=True):
    """An idle session, as its worker knows it. The hashes name its KV, and hold no text."""

    session: str
    block_hashes: list[bytes] = []
    idle_ms: int = 0
    tools: list[str] | None = None
    """As in its last `RoundEnd`, if there was one."""
    is_background: bool = False


class HandOver(msgspec.Struct, frozen=True):
    """Tells a worker to take a session over from one that is draining."""

    context: Context
    source: str = ""
    """The draining worker's `Remote.address`. Empty if the two share a host."""
    prompt_tokens: int = 0
    """Of the session's last round, if known."""


class DrainStatus(msgspec.Struct, frozen=True):
    worker: str
    draining: bool
    open_requests: int
    done: bool = False
    """It is drained: its requests have ended, and the hand-over of its sessions is over."""
    handed_over: int = 0
    """Sessions, since the gateway has known the worker."""
    healthy: bool = False
    epoch: int = 0
    """Grows when the worker restarts."""
    is_last: bool = False
    """It is in service, and has a model that no other worker in service has."""


class Switch(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A change of policy. Omitted fields keep their values, and unknown fields are refused."""

    preset: str | None = None
    observe: bool | None = None


class TemplateVerdict(msgspec.Struct, frozen=True):
    """Whether the chat template lets each round reuse the last one's prompt and output."""

    keeps_prefix: bool | None = None
    """None if that could not be checked."""
    detail: str = ""


class Status(msgspec.Struct, frozen=True, kw_only=True):
    coda_version: str = ""
    preset: str = ""
    mode: str = ACTIVE
    mechanisms: dict[str, str] = {}
    """In force: `admission`, `pause`, `classes`, `reclaim`, `prefetch`, `attention`, `drafts`,
    `tiers` and `layout`."""
    failed: list[str] = []
    """What an exception has turned off: `policies`, `attention`, `drafts`, `waits`, `hashes`."""
    off: list[str] = []
    """The parts that were off from the start, because of this release of vLLM or its flags."""
    notes: list[str] = []
    """What has fallen back, or needs a restart, and why."""
    chat_template: TemplateVerdict | None = None
    observed: dict[str, int] = {}
