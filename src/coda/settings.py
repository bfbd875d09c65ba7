"""Presets, and the settings that a worker is started with."""

import os
import re
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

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


@dataclass(frozen=True, slots=True)
class Policy:
    """One choice per mechanism. The defaults are vLLM's own behaviour."""

    routing: Routing = Routing.ROUND_ROBIN
    admission: Admission = Admission.FIFO
    prefill_cost: PrefillCost = PrefillCost.TOKENS
    tau_ms: float = 5_000
    max_wait_ms: float = 20_000
    cache_aware_threshold: float = 0.0
    """The share of KV memory in use from which vLLM's cache-aware admission reorders."""
    reclaim: Reclaim = Reclaim.LRU
    prefetch: bool = False
    attention: Attention = Attention.WHOLE
    patience: float = 3.0
    """Under `slo-first`, a late request yields for `max_wait_ms` plus this many mean waits."""
    hold_ms: float = 2_000
    """Under `slo-first`, late requests leave a session's room alone this far into a tool call."""
    headroom: float = 1.0
    """Under `slo-first`, late requests leave room for this many contexts of the mean length."""
    slo_ttft_ms: float = 1_000
    slo_ttft_ms_per_1k: float = 62.5
    slo_tbt_ms: float = 100
    bound_step: bool = False
    """Under `slo-first`, admit no more context than a step can decode within `slo_tbt_ms`."""
    pause: bool = False
    """Under `slo-first`, requests with time to spare lend their memory to those with none."""
    fair_users: bool = False
    """Under `slo-first`, a user with many more requests than the others yields to them."""

    def ttft_ms(self, prompt_tokens: int) -> float:
        """The time to the first token that the SLO allows."""
        return self.slo_ttft_ms + self.slo_ttft_ms_per_1k * prompt_tokens / 1000


_PAPER = Policy(
    routing=Routing.SESSION_LENGTH,
    admission=Admission.TIERED_AGING,
    reclaim=Reclaim.TOOL_AWARE,
    attention=Attention.COHORTS,
)

PRESETS = {
    "vllm": Policy(),
    "vllm-cache-aware": Policy(routing=Routing.SESSION, admission=Admission.CACHE_AWARE),
    "smetric": Policy(routing=Routing.SESSION),
    "cachewise": Policy(
        routing=Routing.SESSION, admission=Admission.FEWEST_BLOCKS, reclaim=Reclaim.TOOL_AWARE
    ),
    "paper": _PAPER,
    "coda": replace(
        _PAPER,
        routing=Routing.SESSION_MEMORY,
        admission=Admission.SLO_FIRST,
        bound_step=True,
        pause=True,
        fair_users=True,
        prefill_cost=PrefillCost.CONTEXT,
        reclaim=Reclaim.SESSION_AWARE,
        prefetch=True,
        attention=Attention.AUTO,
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


def home() -> Path:
    """Where profiles and logs are kept."""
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
