"""What a chaos run must show. Each verdict lists what went against it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from benchmarks.chaos.clients import CHAT, MESSAGES, RESPONSES, Exchange
from benchmarks.chaos.faults import KILLS, Outage, Squeeze
from benchmarks.chaos.reference import Reference

RECOVERY_MARGIN_S = 15
SECONDS_PER_KILL = 120
"""A run must fit 10 kills into 20 minutes."""


@dataclass
class Observations:
    start_s: float = 0
    """From the command `coda serve` until both workers served."""
    exchanges: list[Exchange] = field(default_factory=list)
    outages: list[Outage] = field(default_factory=list)
    squeezes: list[Squeeze] = field(default_factory=list)
    num_moved: float = 0
    """Requests that the gateway sent on to the other worker."""
    has_read_disk: bool = False
    num_open_at_end: float = 0
    leftovers: list[str] = field(default_factory=list)
    """Processes, and files in shared memory, after `coda serve` had exited."""


def judge(seen: Observations, reference: Reference) -> dict[str, list[str]]:
    """The verdicts that hold on a machine of any speed."""
    stayed = [e for e in seen.exchanges if e.cut_by != "client"]
    failed = [e for e in stayed if not e.is_answered]
    return {
        "every request that had no output yet is answered": _describe(
            e for e in failed if not e.text
        ),
        "every other is answered or ends in a retryable error": _describe(
            e for e in failed if e.text and not e.has_retryable_error
        ),
        "none hangs": _describe(e for e in stayed if e.cut_by == "timeout")
        + [f"{seen.num_open_at_end:g} stayed open"] * bool(seen.num_open_at_end),
        "none is answered twice": _describe(
            e
            for e in seen.exchanges
            if e.num_starts > 1 or e.num_ends > 1 or len(e.answer) > e.max_tokens
        ),
        "greedy answers are right, whole or in part": _describe(
            e
            for e in seen.exchanges
            if not reference.is_greedy(
                e.prompt, e.answer, must_end=e.is_answered and len(e.answer) < e.max_tokens
            )
        ),
        "each worker comes back": [str(o) for o in seen.outages if o.back_s is None],
        "the disk tier stores again once the disk is freed": [
            str(squeeze) for squeeze in seen.squeezes if not squeeze.stored_again
        ],
        "no process or shared memory is left": seen.leftovers
        + [process for outage in seen.outages for process in outage.survivors],
        "the run tested what it is meant to": _untested(seen),
    }


def judge_timing(seen: Observations, duration_s: float) -> dict[str, list[str]]:
    allowed_s = seen.start_s + RECOVERY_MARGIN_S
    wanted = int(duration_s // SECONDS_PER_KILL)
    num_kills = sum(o.fault in KILLS and o.at_s <= duration_s for o in seen.outages)
    verdicts = {
        f"each worker is back within its start time plus {RECOVERY_MARGIN_S} s": [
            str(o) for o in seen.outages if o.back_s is None or o.back_s > allowed_s
        ],
    }
    if wanted:
        verdicts[f"there were at least {wanted} kills"] = [str(num_kills)] * (num_kills < wanted)
    return verdicts


def _untested(seen: Observations) -> list[str]:
    answered = {(e.path, e.is_streamed) for e in seen.exchanges if e.is_answered}
    needs = {
        "no fault struck": seen.outages,
        "no request had to move": seen.num_moved,
        "the disk never filled": any(squeeze.was_full for squeeze in seen.squeezes),
        "no KV came from disk": seen.has_read_disk,
        "no client hung up": any(e.cut_by == "client" for e in seen.exchanges),
        "no client stalled": any("stalls" in e.manner for e in seen.exchanges),
    }
    for path in (CHAT, MESSAGES, RESPONSES):
        needs[f"{path} was not answered both ways"] = {(path, True), (path, False)} <= answered
    return [lack for lack, is_met in needs.items() if not is_met]


def _describe(exchanges: Iterable[Exchange]) -> list[str]:
    return [
        f"{e.path}, {'streamed' if e.is_streamed else 'whole'}, {e.manner}: {len(e.answer)} of "
        f"{e.max_tokens} tokens, {e.num_starts} starts, {e.num_ends} ends, {e.errors} {e.cut_by}"
        for e in exchanges
    ]
