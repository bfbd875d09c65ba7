"""How many agents a team runs at once, from a trace that says who worked when."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from coda.traces.model import Session

DEFAULT_MAX_GAP_S = 300.0
UNTIMED_RESPONSE_S = 1.0
"""How long a response is taken to last where the trace does not show its end."""
_HOUR_S = 3600


@dataclass(frozen=True, slots=True, kw_only=True)
class Team:
    developers: int
    peak_agents: int
    """The most agents that were at work at one moment."""
    busiest_hour_agents: float
    """The mean number at work, during the hour in which it was highest."""
    span_days: float
    """From the first request to the last."""
    untimed_sessions: int
    """These say nothing of when they ran, and are left out."""

    def developers_served(self, agents: int) -> int:
        """How many developers who work like this team's fit in `agents`, at their peak."""
        return agents * self.developers // self.peak_agents

    def agents_needed(self, developers: int) -> int:
        """The peak of so many developers who work like this team's."""
        return -(-developers * self.peak_agents // self.developers)


def describe_team(
    sessions: Sequence[Session], max_gap_s: float | None = DEFAULT_MAX_GAP_S
) -> Team | None:
    """None if the trace holds no times, or names no developer.

    A session is an agent at work during its requests, and for up to `max_gap_s` of each gap. That
    is what one agent of a load is under the same `--max-gap`, so give both the same value. None
    keeps gaps whole.
    """
    timed = [s for s in sessions if any(round_.sent_at_ms is not None for round_ in s)]
    developers = {round_.developer for session in timed for round_ in session} - {None}
    if not developers:
        return None
    spans_s = np.array([span for session in timed for span in _spans_s(session, max_gap_s)])
    spans_s -= spans_s.min()
    times_s = np.unique(spans_s)
    starts_s, ends_s = np.sort(spans_s, axis=0).T
    at_work = np.searchsorted(starts_s, times_s, "right") - np.searchsorted(
        ends_s, times_s, "right"
    )
    worked_s = np.concatenate([[0], np.cumsum(at_work[:-1] * np.diff(times_s))])
    # The busiest hour begins or ends at a moment when the number at work changes.
    hours_s = np.concatenate([times_s, times_s - _HOUR_S])
    in_hour_s = np.interp(hours_s + _HOUR_S, times_s, worked_s) - np.interp(
        hours_s, times_s, worked_s
    )
    return Team(
        developers=len(developers),
        peak_agents=max(1, int(at_work.max())),
        busiest_hour_agents=float(in_hour_s.max() / _HOUR_S),
        span_days=float(starts_s[-1] / (24 * _HOUR_S)),
        untimed_sessions=len(sessions) - len(timed),
    )


def _spans_s(session: Session, max_gap_s: float | None) -> Iterator[tuple[float, float]]:
    """From when to when the session was at work, for each round. No two spans overlap."""
    timed = sorted((r.sent_at_ms, r.gap_ms or 0) for r in session if r.sent_at_ms is not None)
    for (sent_ms, gap_ms), following in zip_longest(timed, timed[1:]):
        if following is None:
            yield sent_ms / 1e3, sent_ms / 1e3 + UNTIMED_RESPONSE_S
        else:
            away_ms = 0 if max_gap_s is None else max(0, gap_ms - max_gap_s * 1e3)
            yield sent_ms / 1e3, max(sent_ms, following[0] - away_ms) / 1e3
