"""Agents, the gateway's routing and real schedulers, on a virtual clock."""

DEFAULT_SETUP = "a100-qwen3-30b"
