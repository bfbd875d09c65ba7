"""Coda: serve more coding agents from the same GPUs."""
