"""Which program sent a request. The names are a fixed set, so that they can label a metric."""

from collections.abc import Mapping

OTHER = "other"
# By a word in the User-Agent. Agents come first, because they also name the library that they use.
_CLIENTS = {
    "claude-cli": "claude-code",
    "codex": "codex",
    "opencode": "opencode",
    "qwencode": "qwen-code",
    "cline": "cline",
    "aider": "aider",
    "litellm": "litellm",
    "openai/": "openai-sdk",
    "anthropic/": "anthropic-sdk",
}


def client_of(headers: Mapping[str, str]) -> str:
    agent = headers.get("User-Agent", "")[:200].lower()
    return next((name for word, name in _CLIENTS.items() if word in agent), OTHER)
