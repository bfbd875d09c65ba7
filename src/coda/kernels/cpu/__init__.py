"""Paged attention on the CPU, for decode and prefill: `plan` once a step, `run` once a layer."""
