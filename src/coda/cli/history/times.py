"""A moment as an operator types it."""

import contextlib
import re
from datetime import datetime, time, timedelta

from coda.errors import UserError

_AGO = re.compile(r"(\d{1,6}) *(s|sec|second|m|min|minute|h|hour|d|day)s? +ago")
_TIME_OF_DAY = re.compile(r"(?:(today|yesterday) +)?(\d{1,2}):(\d\d)(?::(\d\d))?")
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_moment(text: str, now: datetime) -> float:
    """Seconds since the Unix epoch. `now`, and a time that names no zone, are in local time."""
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if 0 < (seconds := _parse(text.strip(), now).timestamp()) < 2**32 - 86400:
            return seconds
    raise UserError(
        f"Cannot read the time {text[:80]!r}. Write it like 14:30, 'yesterday 14:30', '10 min ago' "
        "or 2026-01-31T14:30. It is local time, unless it ends in Z or an offset."
    )


def _parse(text: str, now: datetime) -> datetime:
    words = text.lower()
    if words == "now":
        return now
    if ago := _AGO.fullmatch(words):
        return datetime.fromtimestamp(now.timestamp() - int(ago[1]) * _UNITS_S[ago[2][0]])
    if clock := _TIME_OF_DAY.fullmatch(words):
        moment = datetime.combine(now, time(int(clock[2]), int(clock[3]), int(clock[4] or 0)))
        is_yesterday = clock[1] == "yesterday" or (clock[1] is None and moment > now)
        return moment - timedelta(days=is_yesterday)
    if ":" not in text:  # A bare date would mean its midnight, which nobody means.
        raise ValueError
    return datetime.fromisoformat(text)
