"""Presets, and the settings that a worker is started with."""

import os
import re
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from coda.errors import UserError


class Routing(StrEnum):
    ROUND_ROBIN = "round-robin"
    SESSION = "session"
    SESSION_LENGTH = "session-length"
    SESSION_MEMORY = "session-memory"


class Admission(StrEnum):
    FIFO = "fifo"
    CACHE_AWARE = "cache-aware"
    FEWEST_BLOCKS = "fewest-blocks"
    TIERED_AGING = "tiered-aging"
    SLO_FIRST = "slo-first"


class PrefillCost(StrEnum):
    TOKENS = "tokens"
    CONTEXT = "context"


class Reclaim(StrEnum):
    LRU = "lru"
    TOOL_AWARE = "tool-aware"
    SESSION_AWARE = "session-aware"


class Attention(StrEnum):
    WHOLE = "whole"
    COHORTS = "cohorts"
    BALANCED = "balanced"
    AUTO = "auto"


class Speculation(StrEnum):
    """Where drafts come from. A draft is a guess at a next token, which the model verifies."""

    AUTO = "auto"
    OFF = "off"
    SUFFIX = "suffix"
    MTP = "mtp"


@dataclass(frozen=True, slots=True)
class Slo:
    """The service-level objective: how soon a request's tokens should come."""

    ttft_s: float = 1.0
    ttft_ms_per_1k: float = 62.5
    """Added to the time to the first token for each 1,000 prompt tokens."""
    tbt_ms: float = 100.0
    """The mean time between tokens."""

    def ttft_ms(self, prompt_tokens: int) -> float:
        """The time allowed until the first token."""
        return self.ttft_s * 1e3 + self.ttft_ms_per_1k * prompt_tokens / 1000

    def decode_ms(self, num_tokens: float) -> float:
        """The time allowed for so many tokens after the first."""
        return self.tbt_ms * num_tokens


@dataclass(frozen=True, slots=True)
class Queueing:
    """How admission prices a waiting request, and when its age counts."""

    prefill_cost: PrefillCost = PrefillCost.TOKENS
    tau_ms: float = 5_000
    max_wait_ms: float = 20_000
    cache_aware_threshold: float = 0.0
    """The share of KV memory in use from which vLLM's cache-aware admission reorders."""


@dataclass(frozen=True, slots=True)
class SloFirstOptions:
    """What only `slo-first` admission reads. A late request is one that has missed the SLO."""

    patience: float = 1.0
    """A late request yields for `max_wait_ms` plus this many mean waits."""
    hold_ms: float = 2_000
    """Late requests leave a session's room alone this far into a tool call."""
    headroom: float = 1.0
    """Late requests leave room for this many contexts of the mean length."""
    max_debt_ms: float = 30_000
    """A session that has waited this much longer than in order of arrival is not paused."""
    bound_step: bool = False
    """Admit no more context than a step can decode within the SLO."""
    pause: bool = False
    """Requests with time to spare lend their memory to those with none."""
    fair_users: bool = False
    """A user with many more requests than the others yields to them."""


@dataclass(frozen=True, slots=True)
class BackgroundOptions:
    """What background requests get, where `classes` is on."""

    share: float = 0.2
    """The share of the worker's time that they may take while interactive requests run."""
    max_wait_ms: float = 600_000
    """At this age the oldest of them goes ahead of interactive requests."""


MAX_DRAFTS = 15
"""Coda's attention kernels take rows of up to 16 tokens: the last token and its drafts."""


@dataclass(frozen=True, slots=True)
class DraftOptions:
    """What only speculation reads."""

    max_drafts: int = 7
    """The most drafts that a step verifies for one request."""
    size_drafts: bool = False
    """Verify only as many drafts as pay, by their acceptance and the cost of the step."""
    share_drafts: bool = False
    """Draft from other users' responses too, as vLLM does. Never across a `cache_salt`."""


@dataclass(frozen=True, slots=True)
class Policy:
    """One choice per mechanism, then their options. The defaults are vLLM's own behaviour."""

    routing: Routing = Routing.ROUND_ROBIN
    admission: Admission = Admission.FIFO
    reclaim: Reclaim = Reclaim.LRU
    prefetch: bool = False
    classes: bool = False
    """Interactive requests go before background ones."""
    attention: Attention = Attention.WHOLE
    speculation: Speculation = Speculation.OFF
    fast_tokenizer: bool = False
    """Tokenize with `fastokens`, where it gives the same ids."""
    reuse_hashes: bool = False
    """Remember the block hashes of recent prompts, and hash only a round's new tokens."""
    tuned_backend: bool = False
    """Use the attention backend of vLLM's that verifies drafts fastest, not its default one."""
    queueing: Queueing = Queueing()
    slo_first: SloFirstOptions = SloFirstOptions()
    drafts: DraftOptions = DraftOptions()
    background: BackgroundOptions = BackgroundOptions()
    slo: Slo = Slo()

    def flat(self) -> dict[str, Any]:
        """Every setting under the one name that it has in flags and in stored settings."""
        values = asdict(self)
        options = values.pop("queueing") | values.pop("slo_first") | values.pop("drafts")
        options |= {f"background_{name}": value for name, value in values.pop("background").items()}
        slo = values.pop("slo")
        slo["ttft_ms"] = slo.pop("ttft_s") * 1e3
        return values | options | {f"slo_{name}": value for name, value in slo.items()}

    def override(self, **flat: Any) -> "Policy":
        """A copy with other values for some of the names in `flat()`."""
        if "slo_ttft_ms" in flat:
            flat["slo_ttft_s"] = flat.pop("slo_ttft_ms") / 1e3
        for name in ("queueing", "slo_first", "drafts", "background", "slo"):
            prefix = f"{name}_" if name in ("background", "slo") else ""
            group = flat.get(name, getattr(self, name))
            given = [field for field in asdict(group) if prefix + field in flat]
            flat[name] = replace(group, **{field: flat.pop(prefix + field) for field in given})
        return replace(self, **flat)


_PAPER = Policy(
    routing=Routing.SESSION_LENGTH,
    admission=Admission.TIERED_AGING,
    reclaim=Reclaim.TOOL_AWARE,
    attention=Attention.COHORTS,
)

PRESETS = {
    "vllm": Policy(),
    "vllm-tuned": Policy(
        routing=Routing.SESSION,
        speculation=Speculation.AUTO,
        fast_tokenizer=True,
        tuned_backend=True,
        drafts=DraftOptions(max_drafts=4, share_drafts=True),
    ),
    "vllm-cache-aware": Policy(routing=Routing.SESSION, admission=Admission.CACHE_AWARE),
    "smetric": Policy(routing=Routing.SESSION),
    "cachewise": Policy(
        routing=Routing.SESSION, admission=Admission.FEWEST_BLOCKS, reclaim=Reclaim.TOOL_AWARE
    ),
    "paper": _PAPER,
    "coda": _PAPER.override(
        routing=Routing.SESSION_MEMORY,
        admission=Admission.SLO_FIRST,
        bound_step=True,
        pause=True,
        fair_users=True,
        classes=True,
        prefill_cost=PrefillCost.CONTEXT,
        reclaim=Reclaim.SESSION_AWARE,
        prefetch=True,
        attention=Attention.AUTO,
        speculation=Speculation.AUTO,
        size_drafts=True,
        fast_tokenizer=True,
        reuse_hashes=True,
        tuned_backend=True,
    ),
}
DEFAULT_PRESET = "coda"


def preset(name: str) -> Policy:
    if name not in PRESETS:
        raise UserError(f"Unknown policy {name!r}. Choose one of: {', '.join(PRESETS)}.")
    return PRESETS[name]


@dataclass(frozen=True, slots=True)
class WorkerSettings:
    """What Coda's plugin is told, under the key `coda` of vLLM's `additional_config`."""

    policy: Policy = PRESETS[DEFAULT_PRESET]
    profile_path: str | None = None
    """None looks the configuration up among the stored profiles."""
    use_profile: bool = True
    """False while profiling, which must work although the stored profile is damaged."""
    preset: str = DEFAULT_PRESET
    """The name of the preset that `policy` was made from."""
    observe: bool = False
    """Leave every decision to vLLM, and count where `policy` would have differed."""
    drafter: str | None = None
    """The method that Coda put in vLLM's `--speculative-config`. None if that is the user's own."""


def home() -> Path:
    """Where profiles, logs and histories are kept."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("CODA_HOME") or Path(cache, "coda"))


_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes in `512MiB`, `96G` or `2TB`: KB, MB, GB and TB are powers of 1000, the rest of 1024."""
    match = _SIZE.fullmatch(text.strip())
    # A bare 64 means gigabytes to some tools and bytes to others.
    if match is None or (text.strip() == match[1] and 0 < float(match[1]) < 1024):
        raise UserError(f"{text!r} is not a size. Write it like 512MiB, 96GiB or 2TB.")
    number, prefix, binary = match.groups()
    if prefix is None:
        return int(float(number))
    base = 1000 if not binary and text.strip().lower().endswith("b") else 1024
    return int(float(number) * base ** ("kmgt".index(prefix.lower()) + 1))


def format_size(num_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if num_bytes < 1024:
            return f"{num_bytes:.4g} {unit}"
        num_bytes /= 1024
    return f"{num_bytes:.4g} TiB"
