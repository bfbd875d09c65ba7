"""Triton picks its interpreter on import, so tests of its kernels get a process of their own."""

import os
import subprocess
import sys

import torch

from tests.kernels import interpreter as _  # noqa: F401

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
EXAMPLES = int(os.environ.get("KERNEL_EXAMPLES", 12 if DEVICE.type == "cuda" else 6))
"""Of each property test. The interpreter takes about half a second for one."""


def run_checks(path, *options):
    """Run a file of tests: on the GPU if there is one, otherwise in the interpreter."""
    interpreter = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment = os.environ | (interpreter if DEVICE.type == "cpu" else {})
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(path), *options]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
