"""API keys, and the users that they belong to."""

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

logger = logging.getLogger(__name__)

MAX_NAME_CHARS = 128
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
    """From the key file, and so arbitrary text. A user without a name is shown by their id."""
    is_admin: bool = False
    team: str = ""
    """Arbitrary text, like the name. Empty for a user who is in no team."""
    service_class: str = wire.INTERACTIVE
    """The highest class that the user's requests can have."""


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
        self._callers, self._file = self._fixed, config.api_key_file
        if self._file:
            self._load(self._file.lines)

    async def watch(self, interval_s: float) -> None:
        def reload(lines: dict[int, str]) -> None:
            self._load(lines)
            logger.info("The key file has changed. It now holds %d keys.", len(lines))

        if self._file:
            await self._file.watch(reload, interval_s)

    def _load(self, lines: dict[int, str]) -> None:
        """Load the whole file, or raise and change nothing. No message quotes a line."""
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
        self._callers = self._fixed | callers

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
                return caller._replace(is_admin=True) if digest == self._admin_digest else caller
        return None
