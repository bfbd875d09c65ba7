"""Agents, the gateway's routing and real schedulers, on a virtual clock."""

DEFAULT_SETUP = "a100-qwen3-30b"
GPUS_PER_HOST = 8
TENSOR_SIZES = (1, 2, 4, 8)
"""The numbers of GPUs that a worker is tried with. They are on one host."""
