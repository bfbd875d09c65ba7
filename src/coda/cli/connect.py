"""`coda connect`: a coding agent's settings for a running server."""

import json
import shlex
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

import typer

from coda.cli import remote
from coda.cli.gateway import API_KEY_VARIABLE
from coda.errors import UserError

_MAX_OUTPUT_TOKENS = 32_000
# An agent's first request alone has about 12,000 tokens.
_MIN_USEFUL_WINDOW = 32_000


class Client(StrEnum):
    CLAUDE = "claude"
    CODEX = "codex"
    OPENCODE = "opencode"


@dataclass(frozen=True, slots=True)
class Server:
    url: str
    model: str
    context_tokens: int
    needs_key: bool

    @property
    def output_tokens(self) -> int:
        """vLLM refuses a request whose prompt and output cap together exceed the window."""
        return max(min(_MAX_OUTPUT_TOKENS, self.context_tokens // 4), 1)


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
    server = _ask_server(url.rstrip("/").removesuffix("/v1"), api_key, model)
    render, advice = {
        Client.CLAUDE: (_claude, "Run these lines in the shell that starts Claude Code."),
        Client.CODEX: (_codex, "Put this at the top of ~/.codex/config.toml."),
        Client.OPENCODE: (_opencode, "Save this as opencode.json in your project."),
    }[client]
    print(render(server))
    if server.needs_key:
        advice += f" Keep your key in {API_KEY_VARIABLE}."
    if server.context_tokens < _MIN_USEFUL_WINDOW:
        advice += (
            f"\nThe model's window of {server.context_tokens:,} tokens is too small for an agent."
            " Serve a model with a longer one."
        )
    typer.echo(advice, err=True)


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
        cards = {card["id"]: card for card in json.loads(body)["data"]}
        name = model or next(iter(cards))
    except (ValueError, LookupError, TypeError, StopIteration, RecursionError):
        raise UserError(f"{url}/v1/models lists no models (HTTP {status}). Check --url.") from None
    if name not in cards:
        raise UserError(f"{url} does not serve {name!r}. Choose one of: {list(cards)}.")
    # A LoRA adapter has the window of its base model.
    window = cards[name].get("max_model_len") or cards.get(cards[name].get("parent"), {}).get(
        "max_model_len"
    )
    if not isinstance(name, str) or not isinstance(window, int) or window < 1:
        raise UserError(f"{url} does not state the model's context window. Is it a Coda server?")
    return Server(url, name, window, needs_key)


def _claude(server: Server) -> str:
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_MODEL": server.model,
        "ANTHROPIC_DEFAULT_OPUS_MODEL": server.model,
        "ANTHROPIC_DEFAULT_SONNET_MODEL": server.model,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": server.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context_tokens),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(server.output_tokens),
        # Otherwise the system prompt's first line differs by session, so none shares its cache.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
    }
    # Without some token, Claude Code asks for a login.
    token = f'"${API_KEY_VARIABLE}"' if server.needs_key else "none"
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    return "\n".join([*lines, f"export ANTHROPIC_AUTH_TOKEN={token}"])


def _codex(server: Server) -> str:
    settings = {
        "model": server.model,
        "model_provider": "coda",
        "model_context_window": server.context_tokens,
        # Codex sends no output cap and fails the turn on an overflow, so it must compact early.
        "model_auto_compact_token_limit": server.context_tokens - server.output_tokens,
        "model_providers.coda.name": "Coda",
        "model_providers.coda.base_url": f"{server.url}/v1",
        "model_providers.coda.wire_api": "responses",
    }
    if server.needs_key:
        settings["model_providers.coda.env_key"] = API_KEY_VARIABLE
    # Dotted keys open no table, so whatever follows in the user's file keeps its meaning.
    return "\n".join(f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in settings.items())


def _opencode(server: Server) -> str:
    options = {"baseURL": f"{server.url}/v1"}
    if server.needs_key:
        options["apiKey"] = f"{{env:{API_KEY_VARIABLE}}}"
    limit = {"context": server.context_tokens, "output": server.output_tokens}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Coda",
        "options": options,
        "models": {server.model: {"limit": limit}},
    }
    return json.dumps({"model": f"coda/{server.model}", "provider": {"coda": provider}}, indent=2)
