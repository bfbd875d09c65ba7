"""`/connect`: each agent's settings as a page or as text, for developers who have no Coda."""

import re
import shlex
from collections.abc import Callable, Iterator
from functools import partial
from html import escape
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import urlencode

from aiohttp import web

from coda.errors import UserError
from coda.gateway.config import GatewayConfig
from coda.gateway.connect.settings import GUIDES, HOST, Client, Server, server_of
from coda.gateway.net.pages import HEADERS, send_file
from coda.gateway.request.access import ANYONE, Access, Caller, Handler
from coda.gateway.request.protocols import ApiError
from coda.wire import API_KEY_VARIABLE

PATH = "/connect"
_STATIC = files(__package__) / "static"


class _Section(NamedTuple):
    title: str
    advice: str
    command: str
    """Fetches the settings in a shell."""
    warning: str
    settings: str


class Connect:
    """The models' names need a key, as in `/v1/models`. Without one, only commands are shown."""

    def __init__(
        self, config: GatewayConfig, cards_for: Callable[[Caller], list[dict[str, Any]]]
    ) -> None:
        self._config, self._cards_for = config, cards_for
        self._page = (_STATIC / "page.html").read_text()

    def routes(self) -> Iterator[tuple[str, str, Handler, Access]]:
        yield "GET", PATH, self._overview, Access.PUBLIC
        for client in Client:
            yield "GET", f"{PATH}/{client}", partial(self._settings, client), Access.USER
        for name, content_type in (("page.css", "text/css"), ("page.js", "text/javascript")):
            handler = partial(send_file, (_STATIC / name).read_bytes(), content_type)
            yield "GET", f"{PATH}/{name}", handler, Access.PUBLIC

    async def _settings(
        self, client: Client, request: web.BaseRequest, caller: Caller
    ) -> web.Response:
        guide, server = GUIDES[client], self._server(request, caller)
        text = f"{guide.write(server)}\n"
        if (warning := guide.warning(server)) and guide.is_shell:
            text += f"echo {shlex.quote(warning)} >&2\n"
        return web.Response(text=text, headers=HEADERS)

    async def _overview(self, request: web.BaseRequest, caller: Caller) -> web.Response:
        is_locked = self._config.has_keys and caller is ANYONE
        server = None if is_locked else self._server(request, caller)
        sections = [self._section(client, request, server) for client in Client]
        if "text/html" not in request.headers.get("Accept", ""):
            paragraphs = (f"# {s.title}\n\n" + "\n\n".join(filter(None, s[1:])) for s in sections)
            return web.Response(text="\n\n".join(paragraphs) + "\n", headers=HEADERS)
        page = self._page.format(
            key_form="" if is_locked else "hidden",
            models=self._models_html(server, caller) if server else "",
            sections="".join(map(_section_html, sections)),
        )
        return web.Response(text=page, content_type="text/html", headers=HEADERS)

    def _section(self, client: Client, request: web.BaseRequest, server: Server | None) -> _Section:
        guide, needs_key = GUIDES[client], self._config.has_keys
        url = f"{self._url(request)}{PATH}/{client}"
        if server and request.query.get("model"):
            url += f"?{urlencode({'model': server.model})}"
        key = f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' if needs_key else ""
        command = f"curl -fsS{key} {shlex.quote(url)}"
        return _Section(
            guide.title,
            guide.advice(needs_key),
            f'eval "$({command})"' if guide.is_shell else command,
            guide.warning(server) if server else "",
            guide.write(server) if server else "",
        )

    def _models_html(self, server: Server, caller: Caller) -> str:
        links = [
            f'<a href="?{urlencode({"model": card["id"]})}">{escape(card["id"])}</a>'
            for card in self._cards_for(caller)
            if card["id"] != server.model
        ]
        return (
            f"These settings are for <b>{escape(server.model)}</b>, which has a window of "
            f"{server.context_tokens:,} tokens.{' Also served: ' * bool(links)}{', '.join(links)}"
        )

    def _server(self, request: web.BaseRequest, caller: Caller) -> Server:
        url, model = self._url(request), request.query.get("model")
        if not (cards := self._cards_for(caller)):
            raise ApiError(503, "No worker has listed a model that you may use. Retry shortly.")
        try:
            return server_of(url, cards, model, self._config.has_keys)
        except UserError as error:
            raise ApiError(404, str(error)) from None

    def _url(self, request: web.BaseRequest) -> str:
        """It goes into shell commands, so nothing but a host and a port is taken from a request."""
        if self._config.public_url:
            return self._config.public_url
        if not re.fullmatch(HOST, host := request.headers.get("Host", "")):
            raise ApiError(400, "The Host header is not a host and a port. Set --public-url.")
        is_secure = request.secure or request.headers.get("X-Forwarded-Proto") == "https"
        return f"{'https' if is_secure else 'http'}://{host}"


def _section_html(section: _Section) -> str:
    title, advice, command, warning, settings = map(escape, section)
    return (
        f"<section><h2>{title}</h2><p>{advice}</p>"
        + (f'<p class="warning">{warning}</p>' if warning else "")
        + (f"<pre>{settings}</pre>" if settings else "")
        + f"<p>From a terminal:</p><pre>{command}</pre></section>"
    )
