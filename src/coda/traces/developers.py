"""Telling a team's developers apart without keeping their names."""

import re
from collections.abc import Hashable, Iterable
from pathlib import Path

from coda.traces.model import Session

_AGENTS_OWN_FOLDERS = re.compile(
    r"""(
        (/(\.config/|\.)?claude)? (/projects(/[^/]+)? | /(-|[A-Za-z]--)[^/]*)?
        (/[0-9a-f]{8}-[0-9a-f-]{27})? (/subagents(/.*)?)?
      | (/\.?codex)? (/(archived_)?sessions)? (/\d{4}/\d\d/\d\d)?
      | ((/\.local/share)?/opencode)? (/storage/(message|part)/[^/]+)?
    )$""",
    re.VERBOSE,
)


class Developers:
    """Gives each developer a number."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def named(self, name: Hashable) -> int:
        return self._numbers.setdefault(name, len(self._numbers))

    def owner_of(self, log: Path) -> int:
        """Logs name no person, so one developer is one folder, less those that the agents make.

        Both `ann/.claude/projects/-src-app/1.jsonl` and `ann/.codex/sessions/2026/06/01/2.jsonl`
        belong to `ann`.
        """
        folder = log.parent.resolve().as_posix()
        return self.named(Path(_AGENTS_OWN_FOLDERS.sub("", folder, count=1)))


def renumber(sessions: Iterable[Session]) -> None:
    """Numbers developers from 0 as they appear, so that a number tells nothing about a file."""
    developers = Developers()
    for session in sessions:
        for round_ in session:
            if round_.developer is not None:
                round_.developer = developers.named(round_.developer)


def forget_team(sessions: Iterable[Session]) -> None:
    """Removes who worked when."""
    for session in sessions:
        for round_ in session:
            round_.developer = round_.sent_at_ms = None
