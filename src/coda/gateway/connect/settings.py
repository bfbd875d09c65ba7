"""Writes each coding agent's settings. They refer to the user's key, and never hold it."""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from coda.errors import UserError
from coda.wire import API_KEY_VARIABLE

_MAX_OUTPUT_TOKENS = 32_000
# An agent's first request alone has about 12,000 tokens.
_MIN_USEFUL_WINDOW = 32_000
_CLAUDE_FAMILIES = ("FABLE", "OPUS", "SONNET", "HAIKU")
HOST = r"(?:[A-Za-z0-9_][A-Za-z0-9._-]{0,252}|\[[0-9A-Fa-f:.]{2,45}\])(?::[0-9]{1,5})?"
_PUBLIC_URL = re.compile(rf"https?://{HOST}(?:/[A-Za-z0-9._~-]+)*")


class Client(StrEnum):
    CLAUDE = "claude"
    CODEX = "codex"
    OPENCODE = "opencode"
    QWEN = "qwen"
    CLINE = "cline"
    AIDER = "aider"


@dataclass(frozen=True, slots=True)
class Server:
    url: str
    model: str
    context_tokens: int
    needs_key: bool

    @property
    def output_tokens(self) -> int:
        """vLLM refuses an output cap that is longer than the window."""
        return max(min(_MAX_OUTPUT_TOKENS, self.context_tokens // 4), 1)


class Guide(NamedTuple):
    title: str
    write: Callable[[Server], str]
    use: str
    """What to do with the settings."""
    is_shell: bool = False
    min_window: int = _MIN_USEFUL_WINDOW
    caveat: str = ""

    def advice(self, needs_key: bool) -> str:
        key = f"Keep your key in {API_KEY_VARIABLE}." if needs_key else ""
        return " ".join(filter(None, (self.use, key, self.caveat)))

    def warning(self, server: Server) -> str:
        if server.context_tokens >= self.min_window:
            return ""
        return (
            f"The model's window of {server.context_tokens:,} tokens is too small for an agent: "
            f"{self.title} needs at least {self.min_window:,}. Serve a model with a longer one."
        )


def check_public_url(url: str) -> str:
    if not _PUBLIC_URL.fullmatch(url := base_url(url)):
        raise UserError("--public-url is not a plain URL. Write it like https://coda.example.com.")
    return url


def base_url(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


def server_of(
    url: str, cards: Iterable[Mapping[str, Any]], model: str | None, needs_key: bool
) -> Server:
    """`cards` are the entries of `/v1/models`, of which the first is the default."""
    by_name = {card["id"]: card for card in cards}
    name = model or next(iter(by_name))
    if name not in by_name:
        raise UserError(f"{url} does not serve {name!r}. Choose one of: {list(by_name)}.")
    # A LoRA adapter has the window of its base model.
    card = by_name[name]
    window = card.get("max_model_len") or by_name.get(card.get("parent"), {}).get("max_model_len")
    if not isinstance(name, str) or not isinstance(window, int) or window < 1:
        raise UserError(f"{url} does not state the model's context window. Is it a Coda server?")
    return Server(url, name, window, needs_key)


def _exports(server: Server, variables: Mapping[str, object], key_variable: str) -> str:
    # Without some key, the clients ask for a login.
    key = f'"${API_KEY_VARIABLE}"' if server.needs_key else "none"
    lines = [f"export {name}={shlex.quote(str(value))}" for name, value in variables.items()]
    return "\n".join([*lines, f"export {key_variable}={key}"])


def _claude(server: Server) -> str:
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_MODEL": server.model,
        **{f"ANTHROPIC_DEFAULT_{family}_MODEL": server.model for family in _CLAUDE_FAMILIES},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": server.context_tokens,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": server.output_tokens,
        # Otherwise the system prompt's first line differs by session, so none shares its cache.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        # Tells the gateway which requests are compactions or side calls.
        "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
        # A tool that is found later would change the list of tools, which opens the prompt.
        "ENABLE_TOOL_SEARCH": "false",
    }
    return _exports(server, variables, "ANTHROPIC_AUTH_TOKEN")


def _codex(server: Server) -> str:
    settings = {
        "model": server.model,
        "model_provider": "coda",
        "model_context_window": server.context_tokens,
        # Codex sends no output cap, so only an early compaction leaves room for an answer.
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
    settings = {
        "model": f"coda/{server.model}",
        "provider": {"coda": provider},
        # A denied sub-agent is left out of a tool's description, and the tools open the prompt.
        "agent": {"plan": {"permission": {"task": {"general": "ask"}}}},
    }
    return json.dumps(settings, indent=2)


def _qwen(server: Server) -> str:
    model = {
        "id": server.model,
        "name": "Coda",
        "baseUrl": f"{server.url}/v1",
        "envKey": API_KEY_VARIABLE,
        "generationConfig": {
            "contextWindowSize": server.context_tokens,
            "samplingParams": {"max_tokens": server.output_tokens},
        },
    }
    settings: dict[str, object] = {
        "model": {"name": server.model},
        "modelProviders": {"openai": [model]},
        "security": {"auth": {"selectedType": "openai"}},
    }
    if not server.needs_key:
        settings["env"] = {API_KEY_VARIABLE: "none"}
    return json.dumps(settings, indent=2)


def _cline(server: Server) -> str:
    name = "openai-compatible"
    provider = {
        "provider": name,
        "model": server.model,
        "baseUrl": f"{server.url}/v1",
        "contextWindow": server.context_tokens,
        "maxTokens": server.output_tokens,
    }
    # Cline ignores an entry that has no date.
    entry = {"settings": provider, "tokenSource": "manual", "updatedAt": "1970-01-01T00:00:00Z"}
    settings = {"version": 1, "lastUsedProvider": name, "providers": {name: entry}}
    return json.dumps(settings, indent=2)


def _aider(server: Server) -> str:
    variables = {
        "AIDER_MODEL": f"hosted_vllm/{server.model}",
        # For a model that it does not know, Aider would summarise after about 1,000 tokens.
        "AIDER_MAX_CHAT_HISTORY_TOKENS": server.context_tokens // 4,
        "AIDER_SHOW_MODEL_WARNINGS": "false",
        "HOSTED_VLLM_API_BASE": f"{server.url}/v1",
    }
    return _exports(server, variables, "HOSTED_VLLM_API_KEY")


GUIDES = {
    Client.CLAUDE: Guide(
        "Claude Code",
        _claude,
        "Run these lines in the shell that starts Claude Code.",
        is_shell=True,
        # It compacts 13,000 tokens short of the output's room, and so in less it never stops.
        min_window=40_960,
        caveat="Its auto mode needs a check by Anthropic's server, so use another permission mode.",
    ),
    Client.CODEX: Guide("Codex", _codex, "Put this at the top of ~/.codex/config.toml."),
    Client.OPENCODE: Guide(
        "OpenCode",
        _opencode,
        "Save this as opencode.json in your project.",
        caveat="To keep the cache, plan mode then asks you before it starts the general sub-agent, "
        "instead of refusing to.",
    ),
    Client.QWEN: Guide("Qwen Code", _qwen, "Save this as ~/.qwen/settings.json, or merge it in."),
    Client.CLINE: Guide(
        "Cline",
        _cline,
        "Save this as ~/.cline/data/settings/providers.json, or merge it in.",
        caveat="Cline itself reads a key from OPENAI_API_KEY.",
    ),
    Client.AIDER: Guide(
        "Aider",
        _aider,
        "Run these lines in the shell that starts Aider.",
        is_shell=True,
        min_window=8192,
    ),
}
