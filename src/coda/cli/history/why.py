"""`coda why`."""

import textwrap
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from coda.cli import load
from coda.cli.groups import with_groups
from coda.cli.history.sources import Sources, printable
from coda.cli.history.times import parse_moment
from coda.errors import UserError

if TYPE_CHECKING:
    from coda.gateway.history.questions import Answer
    from coda.gateway.history.record import Record

JSON_VERSION = 1
_MAX_EXPLAINED = 3
_MAX_LISTED = 10
_WIDTH = 96


@with_groups
def why(
    *,
    request_id: Annotated[
        str | None,
        Argument(help="The id that the client shows: from the answer, or its X-Request-Id."),
    ] = None,
    user: Annotated[str | None, Option(help="Look at this user's requests.")] = None,
    at: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="Around this time, like 14:30, 'yesterday 14:30' or 2026-01-31T14:30Z.  "
            "[default: now]",
        ),
    ] = None,
    minutes: Annotated[int, Option(min=1, max=720, help="How far to look on each side of it.")] = 5,
    sources: Sources,
    as_json: load.Json = False,
) -> None:
    """Explain where a request's time went, or a user's at some moment."""
    from coda.gateway.history.questions import MAX_REQUESTS, REQUESTS_PATH

    if bool(request_id) == bool(user or at):
        raise UserError("Name a request by its id, or else give --user, --at or both.")
    moment = parse_moment(at or "now", datetime.now())
    since, until = max(int(moment) - 60 * minutes, 0), int(moment) + 60 * minutes
    query = {"since": str(since), "until": str(until)} | ({"user": user} if user else {})
    answers = sources.ask(
        REQUESTS_PATH, {"id": request_id.strip()} if request_id else query, needs_all=False
    )
    records = sorted((r for answer in answers for r in answer.requests), key=lambda r: -r.id)
    whose = f" of {user}" if user else ""
    span = f"{_time(since * 1000)} and {_time(until * 1000)}"
    if not records:
        what = f"has the id {request_id}" if request_id else f"{whose} was open between {span}"
        raise UserError(printable(f"No request {what.strip()}.{_limits(answers)}"))
    if as_json:
        return _print_json(records)
    if request_id:
        if len(records) > 1:
            _say(f"{len(records):,} requests have this id. The latest come first.", end="\n\n")
        chosen, others = records[:_MAX_EXPLAINED], records[_MAX_EXPLAINED:]
    else:
        from coda.gateway.history.explain import summary

        is_cut = any(len(answer.requests) >= MAX_REQUESTS for answer in answers)
        cut = " These are only the latest: lower --minutes, or name a user." * is_cut
        _say(f"Between {span}, {summary(records, whose)}{cut}", end="\n\n")
        chosen, others = _choose(records, moment * 1000)
    for number, record in enumerate(chosen):
        print(end="\n" if number else "")
        _explain(record)
    _list(others[:_MAX_LISTED], "Earlier" if request_id else "The longest of the others")


def _choose(records: list["Record"], moment_ms: float) -> tuple[list["Record"], list["Record"]]:
    """To explain: the longest that was open at the moment, and the worst of them all."""
    ranked = sorted(records, key=lambda r: (not r.is_notable, -r.duration_ms))
    then = [r for r in ranked if r.arrived_ms <= moment_ms <= r.ended_ms][:1]
    chosen = then + [r for r in ranked[:1] if r not in then]
    return chosen, sorted((r for r in ranked if r not in chosen), key=lambda r: -r.duration_ms)


def _limits(answers: list["Answer"]) -> str:
    own = (
        "" if all(a.sees_all for a in answers) else " This key shows only its own user's requests."
    )
    oldest = [answer.kept_since_ms for answer in answers if answer.kept_since_ms]
    return own + (f" The history begins at {_time(min(oldest))}." if oldest else "")


def _time(ms: float) -> str:
    return f"{datetime.fromtimestamp(ms / 1000).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def _say(text: str, end: str = "\n") -> None:
    lines = textwrap.wrap(printable(text), _WIDTH, break_long_words=False, break_on_hyphens=False)
    print("\n".join(lines), end=end)


def _explain(record: "Record") -> None:
    from coda.gateway.history import explain

    model = f" for {record.model}" if record.model else ""
    _say(f"Request {record.request_id}, from {record.user}{model}, at {_time(record.arrived_ms)}")
    _say(f"{explain.verdict(record)} {explain.main_cause(record.parts_ms)}", end="\n\n")
    for name, ms in record.parts_ms.items():
        print(f"  {explain.duration(ms):>9}  {printable(explain.part(name).activity)}")
    if sentences := " ".join(explain.circumstances(record)):
        print()
        _say(sentences)


def _list(records: list["Record"], title: str) -> None:
    from coda.gateway.history import explain

    if records:
        print(f"\n{title}:")
    for r in records:
        took, outcome = explain.duration(r.duration_ms), explain.outcome(r)
        print(printable(f"  {_time(r.arrived_ms)} {took:>9}  {outcome:<14}  {r.request_id}"))


def _print_json(records: list["Record"]) -> None:
    import json

    import msgspec

    from coda.gateway.history import explain

    def described(record: "Record") -> dict[str, object]:
        fields = msgspec.structs.asdict(record)
        del fields["id"], fields["run"]
        sentences = explain.verdict(record), *explain.circumstances(record)
        return {**fields, "explanation": " ".join(sentences)}

    print(json.dumps({"version": JSON_VERSION, "requests": list(map(described, records))}))
