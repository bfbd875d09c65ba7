"""The users file: each user's keys, team, class of service and limits, in TOML.

A key in the wrong place may stand where a name belongs, so no message quotes an unknown name.
"""

import re
import tomllib
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from coda import wire
from coda.errors import UserError

VERSION = 1
MAX_NAME_CHARS = 128
_HEADER_NAME = re.compile(r"[\w-]{1,128}", re.ASCII)
_KEY_HEADERS = ("authorization", "x-api-key")


class Entry(NamedTuple):
    """One user's table. Each field is the setting of that name, with `-` in place of `_`."""

    keys: tuple[str, ...] = ()
    team: str = ""
    service_class: str = wire.INTERACTIVE
    """The setting is called `class`."""
    max_open_requests: int | None = None
    daily_tokens: int | None = None
    models: frozenset[str] | None = None
    user_header: str = ""
    team_header: str = ""


def is_name(value: object) -> bool:
    """Whether it can name a user or a team. Bytes that were not UTF-8 read as U+FFFD."""
    if not (isinstance(value, str) and 0 < len(value) <= MAX_NAME_CHARS):
        return False
    return value == value.strip() and "\N{REPLACEMENT CHARACTER}" not in value


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _is_header(value: object) -> bool:
    is_well_formed = isinstance(value, str) and _HEADER_NAME.fullmatch(value)
    return bool(is_well_formed) and str(value).lower() not in _KEY_HEADERS


_NAME = f"UTF-8 text of 1 to {MAX_NAME_CHARS} characters, with no space at either end"
_COUNT = "a whole number of 0 or more, without quotes"
_HEADER = "the name of a header that holds no key"
_SETTINGS: dict[str, tuple[Callable[[object], bool], str]] = {
    "keys": (_is_texts, 'a list, like ["sk-4f9c1e7a"]'),
    "team": (is_name, _NAME),
    "class": (wire.CLASSES.__contains__, " or ".join(f'"{name}"' for name in wire.CLASSES)),
    "max-open-requests": (_is_count, _COUNT),
    "daily-tokens": (_is_count, _COUNT),
    "models": (_is_texts, "a list of the models' names"),
    "user-header": (_is_header, _HEADER),
    "team-header": (_is_header, _HEADER),
}


def parse_users(text: str, path: Path) -> dict[str, Entry]:
    """The entries by the user's name."""
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r" \(at [^()]*\)$", str(error))
        raise UserError(f"{path} is not valid TOML{place[0] if place else ''}. Mend it.") from None
    version, users = table.pop("version", None), table.pop("users", None)
    if type(version) is not int:
        raise UserError(f"{path} must begin with the line version = {VERSION}.")
    if version != VERSION:
        raise UserError(
            f"{path} has version = {version}, and this Coda reads version = {VERSION}. "
            "Correct it, or upgrade Coda."
        )
    if table or not (users and isinstance(users, dict)):
        raise UserError(f"{path} must hold a table [users.NAME] for each user, and nothing else.")
    entries = {}
    for number, (name, settings) in enumerate(users.items(), 1):
        if not isinstance(settings, dict):
            raise UserError(f"User number {number} in {path} must be a table: [users.NAME].")
        if not is_name(name):
            raise UserError(f"The name of user number {number} in {path} must be {_NAME}.")
        entries[name] = _entry(settings, f"user {name!r} in {path}")
    return entries


def _entry(given: dict[str, Any], place: str) -> Entry:
    values: dict[str, Any] = {}
    for written, value in given.items():
        if (name := written.replace("_", "-")) not in _SETTINGS:
            raise UserError(f"The {place} has an unknown setting. {_advice(name, value)}")
        is_valid, form = _SETTINGS[name]
        if not is_valid(value):
            raise UserError(f"{name} of the {place} must be {form}.")
        if (field := "service_class" if name == "class" else name.replace("-", "_")) in values:
            raise UserError(f"The {place} has {name} twice, with - and with _. Remove one.")
        values[field] = value
    entry = Entry(**values)
    if entry.team_header and not entry.user_header:
        raise UserError(f"team-header of the {place} needs user-header as well.")
    models = None if entry.models is None else frozenset(entry.models)
    return entry._replace(keys=tuple(entry.keys), models=models)


def _advice(name: str, value: object) -> str:
    if isinstance(value, dict):
        return 'Put a name that has a dot in quotes, like [users."ann@example.com"].'
    if close := get_close_matches(name.lower()[:MAX_NAME_CHARS], _SETTINGS, n=1):
        return f"Did you mean {close[0]}?"
    return f"The settings are {', '.join(_SETTINGS)}."
