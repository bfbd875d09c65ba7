"""Asking one or several histories a question: through their gateways, or in their files."""

import os
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from coda.cli import remote
from coda.cli.gateway import API_KEY_VARIABLE
from coda.errors import UserError
from coda.wire import ADMIN_KEY_VARIABLE

if TYPE_CHECKING:
    from coda.gateway.history.questions import Answer, Query

DEFAULT_URL = "http://127.0.0.1:8000"
_TIMEOUT_S = 30


def printable(text: str) -> str:
    """Other people's text, with escapes for whatever a terminal would act on or hide."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def warn(text: str) -> None:
    print(f"coda: {printable(text)}", file=sys.stderr)


@dataclass(frozen=True)
class Sources:
    url: Annotated[
        list[str] | None,
        Option(help=f"A gateway's address. Repeat it for each.  [default: {DEFAULT_URL}]"),
    ] = None
    file: Annotated[
        list[Path] | None,
        Option(help="A history's file, which needs no gateway. Repeat it for each."),
    ] = None
    api_key: Annotated[
        str | None,
        Option(
            metavar="KEY",
            help="A user's key shows that user, and the administrator's shows everybody.  "
            f"[default: {ADMIN_KEY_VARIABLE}, or else {API_KEY_VARIABLE}]",
        ),
    ] = None

    def ask(self, route: str, query: "Query", *, needs_all: bool) -> list["Answer"]:
        """One answer for each history: gateways that share a file count once."""
        urls = self.url or ([] if self.file else [DEFAULT_URL])
        readers = {url: partial(self._from_gateway, url) for url in urls}
        readers |= {str(path): partial(_from_file, path) for path in self.file or ()}
        answers: dict[str, Answer] = {}
        for name, read in readers.items():
            try:
                answer = read(route, query)
            except UserError as error:
                if needs_all or len(readers) == 1:
                    raise UserError(printable(str(error))) from None
                warn(str(error))
                continue
            answers.setdefault(answer.history, answer)
            if answer.problem:
                warn(f"The history of {name} {answer.problem}, so requests may be missing.")
            elif not answer.is_in_file:
                warn(f"{name} has no --history, so it knows only of recent requests.")
        if not answers:
            raise UserError("None of the histories could be read.")
        return list(answers.values())

    def _from_gateway(self, url: str, route: str, query: "Query") -> "Answer":
        from urllib.parse import urlencode

        import msgspec

        from coda.gateway.history.questions import Answer

        key = self.api_key or os.environ.get(ADMIN_KEY_VARIABLE) or os.environ.get(API_KEY_VARIABLE)
        url, target = url.rstrip("/").removesuffix("/v1"), urlencode(query, errors="replace")
        status, body = remote.call(url, f"GET {route}?{target}", key, timeout_s=_TIMEOUT_S)
        if status == 401:
            raise UserError(
                f"{url} needs {'another' if key else 'a'} key. Pass --api-key, "
                f"or set {ADMIN_KEY_VARIABLE} or {API_KEY_VARIABLE}."
            )
        if status == 404:
            raise UserError(f"{url} has no history: it is a worker, or an earlier Coda.")
        try:
            if status == 200:
                return msgspec.json.decode(body, type=Answer)
            raise UserError(f"{url} refuses: {msgspec.json.decode(body)['error']['message']}")
        except (msgspec.DecodeError, ValueError, TypeError, KeyError, RecursionError):
            raise UserError(f"{url} does not answer as a gateway does (HTTP {status}).") from None


def _from_file(path: Path, route: str, query: "Query") -> "Answer":
    import sqlite3
    from contextlib import closing

    import msgspec

    from coda.gateway.history import file
    from coda.gateway.history.questions import QUESTIONS
    from coda.gateway.history.record import mark_cut_off
    from coda.gateway.request.protocols import ApiError

    try:
        with closing(file.open_to_read(path)) as db:
            answer = QUESTIONS[route](db, query, None)
    except (OSError, sqlite3.Error, msgspec.DecodeError, file.Unusable) as error:
        raise UserError(f"{path} {file.describe(error)}.") from None
    except ApiError as error:
        raise UserError(error.message) from None
    mark_cut_off(answer.requests, run=None)
    return answer
