"""A request's record in plain sentences, for `coda why` and the dashboard.

The sentences hold other people's names as they are. Whoever shows them must keep them text.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from coda import wire
from coda.gateway.history.record import CUT_OFF, OPEN, REFUSALS, STOCK, Record
from coda.gateway.prefixes.causes import advice
from coda.gateway.workers.events import CLIENT_LEFT


class Part(NamedTuple):
    title: str
    activity: str
    """It completes "It spent 3 s ..."."""
    kind: str
    """`waiting`, `prefill`, `decode`, `stalled`, or `unknown` if the worker did not say."""


PARTS = {
    "upload": Part("Upload", "arriving at the gateway", "waiting"),
    "held": Part("In the gateway", "in the gateway, before it was sent to a worker", "waiting"),
    "retry": Part("Earlier attempts", "on workers that failed it, or had no room", "waiting"),
    "intake": Part("Intake", "being tokenized, or waiting for the running step to end", "waiting"),
    "busy": Part("Worker busy", "in the queue, with no slot or token budget free", "waiting"),
    "memory": Part("No room in KV memory", "waiting for room in KV memory", "waiting"),
    "order": Part("Others were put first", "in the queue while others were put first", "waiting"),
    "loading": Part("Loading KV", "loading its cached prefix from a lower tier or host", "waiting"),
    "prefill": Part("Prefill", "computing the part of its prompt that was not cached", "prefill"),
    "waiting": Part("Queue and prefill", "on the worker before its first token", "unknown"),
    "worker": Part("On the worker", "on the worker, from its queue to the last token", "unknown"),
    "decode": Part("Decoding", "generating its answer", "decode"),
    "paused": Part("Paused", "paused in mid-answer, so that other requests could run", "stalled"),
    "stalled": Part("Stalled", "stalled in mid-answer, with no output from the worker", "stalled"),
    "client": Part("Slow client", "waiting for its client to read the answer", "stalled"),
    "transit": Part("Transit", "on the network and in the worker's API server", "decode"),
}
_TIERS = {"gpu": "the GPU", "dram": "DRAM", "remote": "another host", "other": "another store"}
_REASONS = {
    "affinity": "held the session's prefix",
    "load": "had the least load",
    "memory": "had room in KV memory",
    "sooner": "could start it sooner than the session's own host",
    "moved": "could start it sooner than the worker where it was waiting",
    "length": "was decoding contexts of a like length",
    "round_robin": "was next in turn",
}


def part(name: str) -> Part:
    """A later worker may report a cause that this gateway does not know."""
    return PARTS.get(name) or Part(name, f"waiting ({name})", "waiting")


def duration(ms: float) -> str:
    if ms < 999.5:
        return f"{ms:.0f} ms"
    return f"{ms / 1000:.3g} s" if ms < 120_000 else f"{ms / 60_000:,.1f} min"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def tone(record: Record) -> str:
    """`good`, `warn`, `bad`, or "" where there is nothing to judge."""
    if record.has_failed or record.met_slo is False:
        return "bad"
    if record.has_stalled or record.num_pauses or record.status == CUT_OFF:
        return "warn"
    return "good" if record.met_slo else ""


def outcome(record: Record) -> str:
    """A few words, for a list of requests."""
    status = record.status
    if record.has_failed:
        return f"{'Refused' if _was_refused(record) else 'Failed'} ({status})"
    if status == OPEN and record.is_notable:
        return "Open, and late" if record.met_slo is False else "Open, stalled"
    if status != 200:
        return {OPEN: "In progress", CUT_OFF: "End unknown", CLIENT_LEFT: "Client left"}[status]
    if record.met_slo is False:
        return "Missed the SLO"
    if record.has_stalled or record.num_pauses:
        return "Paused" if record.num_pauses else "Stalled"
    return "Met the SLO" if record.met_slo else "Answered"


def _was_refused(record: Record) -> bool:
    return record.status < 500 or (record.status in REFUSALS and not record.output_tokens)


def verdict(record: Record) -> str:
    """How the request ended, and how it stands against the SLO."""
    took, status = duration(record.duration_ms), record.status
    if record.has_failed:
        what = "was refused" if _was_refused(record) else "failed"
        return f"It {what} with HTTP {status} after {took}. {record.failure}".strip()
    opening = {
        OPEN: f"It has been open for {took}",
        CUT_OFF: f"It was still open after {took}, and its gateway stopped or has not said more",
        CLIENT_LEFT: f"Its client left after {took}",
    }.get(status, f"It took {took}")
    if record.met_slo is not None:
        standing = "met" if record.met_slo else "missed"
        on_average = " on average" * (record.met_slo and record.has_stalled)
        opening += f" and {standing} the SLO{on_average}" if status == 200 else ", and was late"
    return " ".join([f"{opening}.", *_against_slo(record), *_interruptions(record)])


def _against_slo(record: Record) -> Iterator[str]:
    allowed_ms, num_later = record.allowed_first_token_ms, max(record.output_tokens - 1, 0)
    if record.service_class == wire.BACKGROUND:  # The SLO does not apply to it.
        if record.first_token_ms is not None:
            yield f"Its first token came after {duration(record.first_token_ms)}."
    elif not record.is_stream:
        if record.status == 200:
            allowed = duration(allowed_ms + num_later * record.allowed_ms_per_token)
            yield f"It was not streamed, so the SLO allows {allowed} for the whole answer."
    elif record.first_token_ms is None:
        yield f"No token had come, and {duration(allowed_ms)} is allowed for the first."
    else:
        first = f"Its first token came after {duration(record.first_token_ms)}"
        pace = ""
        if num_later:
            later_ms = record.duration_ms - record.parts_ms.get("upload", 0) - record.first_token_ms
            pace = (
                f", and then one every {duration(max(later_ms, 0) / num_later)} "
                f"({duration(record.allowed_ms_per_token)} allowed)"
            )
        yield f"{first} ({duration(allowed_ms)} allowed){pace}."


def _interruptions(record: Record) -> Iterator[str]:
    if record.num_pauses:
        times = "once" if record.num_pauses == 1 else f"{record.num_pauses} times"
        yield f"It was paused {times}, for {duration(record.parts_ms.get('paused', 0))} in all."
    if record.has_stalled and record.longest_gap_ms:
        yield f"Its output stalled for up to {duration(record.longest_gap_ms)}."


def main_cause(parts_ms: dict[str, int]) -> str:
    total_ms = sum(parts_ms.values())
    if not total_ms:
        return ""
    name, ms = max(parts_ms.items(), key=lambda item: item[1])
    share = f"{duration(ms)}, or {ms / total_ms:.0%},"
    return f"The largest part of the time, {share} was spent {part(name).activity}."


def circumstances(record: Record) -> Iterator[str]:
    """What else bears on its time: its worker, its class, its cache and its task."""
    if record.waiting_for:
        yield f"When its worker last reported, it was {part(record.waiting_for).activity}."
    if record.service_class == wire.BACKGROUND:
        yield "It was a background request, so interactive ones went first."
        if record.gpu_ms is not None:
            yield "Its times for the prompt and the answer include any steps that it sat out."
    if record.adaptations:
        yield f"The gateway adapted it to the model ({', '.join(record.adaptations)})."
    if not record.worker:
        return
    reason = _REASONS.get(record.reason, f"was chosen by {record.reason}")
    yield (
        f"It went to {record.worker}, which {reason} and had "
        f"{plural(record.worker_load, 'other request')}."
    )
    if record.num_attempts > 1:
        yield f"That was attempt number {record.num_attempts}."
    if record.preset == STOCK:
        yield "That worker ran stock vLLM, which does not report where a request's time goes."
    elif record.gpu_ms is None and record.status in (200, CLIENT_LEFT):
        yield "That worker gave no final account of it."
    yield _tokens(record)
    if record.loss_cause:
        title, remedy = advice(record.loss_cause, record.loss_message)
        took = f", which took about {duration(record.lost_ms)}" if record.lost_ms else ""
        yield (
            f"{title}, so {plural(record.lost_tokens, 'token')} had to be computed again{took}. "
            f"{remedy}"
        ).strip()
    if record.task_ms is not None and (record.task_rounds or 0) > 1:
        yield (
            f"It ended a task of {record.task_rounds} requests, "
            f"which took {duration(record.task_ms)} in all."
        )


def _tokens(record: Record) -> str:
    prompt = "about " * record.is_prompt_estimated + plural(record.prompt_tokens, "token")
    output = "about " * record.is_output_estimated + f"{record.output_tokens:,}"
    cached = ""
    if record.cached_tokens is not None:
        cached = f", of which {record.cached_tokens:,} were cached"
    if tiers := [f"{n:,} from {_TIERS.get(t, t)}" for t, n in record.reused_tokens.items()]:
        cached += f" ({', '.join(tiers)})"
    gpu = "" if record.gpu_ms is None else f" It used {duration(record.gpu_ms)} of GPU time."
    return f"Its prompt had {prompt}{cached}, and its answer had {output}.{gpu}"


def summary(records: Sequence[Record], whose: str) -> str:
    """Several requests together. `whose` is like " of Ann", or empty."""
    parts: Counter[str] = Counter()
    for record in records:
        parts.update(record.parts_ms)
    troubles = {
        "missed the SLO": sum(r.met_slo is False and not r.has_failed for r in records),
        "stalled or paused": sum(r.has_stalled for r in records),
        "refused or failed": sum(r.has_failed for r in records),
    }
    listed = ", ".join(f"{number:,} {what}" for what, number in troubles.items() if number)
    return (
        f"{plural(len(records), 'request')}{whose} took {duration(parts.total())} in all: "
        f"{listed or 'none was late, stalled or refused'}. {main_cause(parts)}"
    ).strip()
