"""`coda connect`: a coding agent's settings for a running server."""

import json
from typing import Annotated

import typer

from coda.cli import remote
from coda.errors import UserError
from coda.gateway.connect.settings import GUIDES, Client, Server, base_url, server_of
from coda.wire import API_KEY_VARIABLE


def connect(
    client: Annotated[Client, typer.Argument(help="The coding agent.")],
    url: Annotated[str, typer.Option(help="The server's address.")] = "http://127.0.0.1:8000",
    api_key: Annotated[
        str | None,
        typer.Option(envvar=API_KEY_VARIABLE, metavar="KEY", help="Your key. It is not printed."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="One of the server's models.  [default: the first]")
    ] = None,
) -> None:
    """Print a coding agent's settings for a running server."""
    guide, server = GUIDES[client], _ask_server(base_url(url), api_key, model)
    print(guide.write(server))
    typer.echo(f"{guide.advice(server.needs_key)}\n{guide.warning(server)}".rstrip(), err=True)


def _ask_server(url: str, api_key: str | None, model: str | None) -> Server:
    status, body = remote.call(url, "GET /v1/models", None)
    needs_key = status == 401
    if needs_key and api_key:
        status, body = remote.call(url, "GET /v1/models", api_key)
    if status == 401:
        raise UserError(f"{url} wants a valid key. Set {API_KEY_VARIABLE}, or pass --api-key.")
    if status == 503:
        raise UserError(f"{url} has no worker ready. Try again once the model has loaded.")
    try:
        return server_of(url, json.loads(body)["data"], model, needs_key)
    except (ValueError, LookupError, TypeError, StopIteration, RecursionError):
        raise UserError(f"{url}/v1/models lists no models (HTTP {status}). Check --url.") from None
