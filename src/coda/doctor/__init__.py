"""Checks Coda against stock vLLM on the host that will serve."""
