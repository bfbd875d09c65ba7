"""Coda's attention backends for vLLM, and their profiler."""
