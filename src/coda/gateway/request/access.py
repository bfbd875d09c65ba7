"""API keys, and the users that they belong to."""

import asyncio
import hashlib
import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from aiohttp import web

from coda import wire
from coda.errors import UserError
from coda.gateway.config import GatewayConfig
from coda.gateway.request.protocols import ApiError
from coda.gateway.request.users_file import MAX_NAME_CHARS, Entry, is_name, parse_users

logger = logging.getLogger(__name__)

_LOOKS_LIKE_MORE_FIELDS = re.compile(r"=|\s(?:#|//)|\t")
_KEY = re.compile(r"[!-~]+")


class Access(Enum):
    PUBLIC = auto()
    USER = auto()
    """A user's key or the administrator's. Where users have no keys, anybody."""
    ADMIN = auto()


class Caller(NamedTuple):
    id: str
    """A digest that is the same on every gateway and reveals no key. Workers are told only this."""
    name: str
    """Arbitrary text. A user without a name is shown by their id."""
    is_admin: bool = False
    team: str = ""
    """Arbitrary text, like the name. Empty for a user who is in no team."""
    service_class: str = wire.INTERACTIVE
    """The highest class that the user's requests can have."""
    max_open_requests: int | None = None
    daily_tokens: int | None = None
    models: frozenset[str] | None = None
    """The only models that the user may use. None stands for all."""


ANYONE = Caller("anyone", "anyone")
Handler = Callable[[web.BaseRequest, Caller], Awaitable[web.StreamResponse]]


def check_key(key: str, what: str) -> None:
    if not _KEY.fullmatch(key):
        raise UserError(f"{what} is empty, or has a space or a character outside ASCII. Mend it.")


def _digest(text: str) -> bytes:
    return hashlib.blake2s(text.encode(errors="surrogateescape")).digest()


def _caller(key: str, name: str = "") -> Caller:
    """Keys that share a name are one user, so that sessions survive the replacement of a key."""
    id_ = _digest(f"name {name}" if name else key)[:8].hex()
    return Caller(id_, name or id_)


def _with_entry(name: str, entry: Entry) -> Caller:
    return _caller("", name)._replace(
        team=entry.team,
        service_class=entry.service_class,
        max_open_requests=entry.max_open_requests,
        daily_tokens=entry.daily_tokens,
        models=entry.models,
    )


def _forwarded(headers: Mapping[str, str], header: str) -> str:
    """The name that a proxy has put in a header. Empty if there is none."""
    sent = headers.get(header, "").encode(errors="surrogateescape")
    if (name := sent.decode(errors="replace").strip()) and not is_name(name):
        raise ApiError(400, f"{header} must be UTF-8 text of at most {MAX_NAME_CHARS} characters.")
    return name


class Users:
    """Keys are looked up by digest, so the time taken says nothing about a key."""

    def __init__(self, config: GatewayConfig) -> None:
        for key in config.api_keys:
            check_key(key, "An API key")
        self._fixed = {_digest(key): _caller(key) for key in config.api_keys}
        self._admin_digest = None
        if config.admin_key is not None:
            check_key(config.admin_key, "The administrator's key")
            self._admin_digest = _digest(config.admin_key)
            self._fixed.setdefault(self._admin_digest, _caller(config.admin_key, "admin"))
        self._needs_key = config.has_keys
        self._file, self._users_file = config.api_key_file, config.users_file
        users = self._users_file
        self._combine(
            self._read_keys(self._file.lines) if self._file else {},
            parse_users(users.text, users.path) if users else {},
        )

    async def watch(self, interval_s: float) -> None:
        def reload_keys(lines: dict[int, str]) -> None:
            self._combine(self._read_keys(lines), self._entries)
            logger.info("The key file has changed. It now holds %d keys.", len(lines))

        def reload_users(text: str) -> None:
            assert self._users_file
            self._combine(self._listed, parse_users(text, self._users_file.path))
            logger.info("The users file has changed. It now holds %d users.", len(self._entries))

        async with asyncio.TaskGroup() as group:
            if self._file:
                group.create_task(self._file.watch(reload_keys, interval_s))
            if self._users_file:
                group.create_task(self._users_file.watch_text(reload_users, interval_s))

    def _combine(self, listed: dict[bytes, Caller], entries: dict[str, Entry]) -> None:
        """Put the key file's users and the users file's in force, or raise and change nothing.

        A key that is in both is the users file's, so that it can move from one to the other.
        """
        named = {name: _with_entry(name, entry) for name, entry in entries.items()}
        own: dict[bytes, Caller] = {}
        for name, entry in entries.items():
            assert self._users_file
            place = f"the user {name!r} in {self._users_file.path}"
            for key in entry.keys:
                check_key(key, f"A key of {place}")
                if own.setdefault(_digest(key), named[name]).name != name:
                    raise UserError(f"A key of {place} is another user's too. Give each their own.")
        others = {digest: named.get(c.name, c) for digest, c in listed.items()}
        self._callers = self._fixed | others | own
        self._listed, self._entries, self._named = listed, entries, named

    def _read_keys(self, lines: dict[int, str]) -> dict[bytes, Caller]:
        """No message quotes a line."""
        assert self._file
        if not lines:
            raise UserError(f"{self._file.path} holds no key. Write one on each line.")
        callers: dict[bytes, Caller] = {}
        for number, line in lines.items():
            place = f"line {number} of {self._file.path}"
            key, *rest = line.split(maxsplit=1)
            check_key(key, f"The key on {place}")
            # The label is required, or a line written as NAME KEY would make the name a key.
            label, _, name = "".join(rest).partition("=")
            if rest and (label != "user" or not 0 < len(name) <= MAX_NAME_CHARS):
                raise UserError(
                    f"Cannot read {place}. Write KEY, or KEY user=NAME "
                    f"with a name of at most {MAX_NAME_CHARS} characters."
                )
            if _LOOKS_LIKE_MORE_FIELDS.search(name):
                self._file.warn_once(
                    number,
                    line,
                    "all that follows user= is taken as the user's name. A line has no other "
                    "fields, and a comment needs a line of its own.",
                )
            elif "user=" in key:
                advice = "user= is taken as part of the key. Write the key, a space, and user=NAME."
                self._file.warn_once(number, line, advice)
            caller = _caller(key, name.strip())
            if callers.setdefault(_digest(key), caller) != caller:
                raise UserError(f"The key on {place} is another user's too. Give each their own.")
        return callers

    def identify(self, headers: Mapping[str, str], access: Access = Access.USER) -> Caller:
        if access is Access.ADMIN and self._admin_digest is None:
            raise ApiError(
                403, f"This needs an administrator's key. Start with {wire.ADMIN_KEY_VARIABLE} set."
            )
        caller = self._find(headers) if self._callers else None
        if caller is None:
            if access is Access.PUBLIC or (access is Access.USER and not self._needs_key):
                return ANYONE
            raise ApiError(
                401,
                "The API key is missing or wrong. Send it as a Bearer token or in x-api-key.",
                code="invalid_api_key",
            )
        if access is Access.ADMIN and not caller.is_admin:
            raise ApiError(403, "This needs the administrator's key.")
        return caller

    def _find(self, headers: Mapping[str, str]) -> Caller | None:
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        for key in (bearer, headers.get("x-api-key")):
            if key and (caller := self._callers.get(digest := _digest(key))):
                if digest == self._admin_digest:
                    return caller._replace(is_admin=True)
                entry = self._entries.get(caller.name)
                return self._behind(caller, entry, headers) if entry else caller
        return None

    def _behind(self, caller: Caller, entry: Entry, headers: Mapping[str, str]) -> Caller:
        """The user whom a proxy names. Only a key whose user has `user-header` is believed.

        A user with no entry gets the proxy's settings. Nobody gets a class or a model that the
        proxy's own key lacks.
        """
        if not (entry.user_header and (name := _forwarded(headers, entry.user_header))):
            return caller
        user = self._named.get(name) or _with_entry(name, entry._replace(team=""))
        team = user.team or (entry.team_header and _forwarded(headers, entry.team_header))
        limits = [models for models in (user.models, caller.models) if models is not None]
        is_background = wire.BACKGROUND in (user.service_class, caller.service_class)
        return user._replace(
            team=team or caller.team,
            service_class=wire.BACKGROUND if is_background else wire.INTERACTIVE,
            models=frozenset.intersection(*limits) if limits else None,
        )
