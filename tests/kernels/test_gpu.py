import re
from itertools import product
from pathlib import Path

import pytest
import torch

from coda.kernels.geometry import Geometry
from tests.kernels.compiling import CARDS, calls, compile_call
from tests.kernels.triton_process import run_checks

CHECKS = Path(__file__).with_name("gpu_checks.py")
HEADS = {
    "qwen": (Geometry(32, 4, 128, 64), torch.bfloat16),
    "hybrid": (Geometry(16, 2, 256, 1088), torch.bfloat16),
    "small": (Geometry(9, 3, 64, 16), torch.float16),
}
QUICK = [(80, "qwen", 8, "auto"), (90, "qwen", 8, "fp8"), (90, "hybrid", 4, "auto")]
EVERY = [
    *product(CARDS, ["qwen"], [8, 16], ["auto", "fp8"]),
    *product(CARDS, ["hybrid"], [4], ["auto", "fp8"]),
    *product(CARDS, ["small"], [8], ["auto"]),
]
RESERVED_BYTES = 1024
"""The shared memory that the driver keeps for each program."""


def test_the_kernel_matches_float64():
    run_checks(CHECKS)


@pytest.mark.slow
def test_the_kernel_matches_float64_on_many_more_steps(monkeypatch):
    monkeypatch.setenv("KERNEL_EXAMPLES", "40")
    run_checks(CHECKS, "-k", "unequal_drafts or any_tree")


@pytest.mark.parametrize(
    ("capability", "heads", "max_query_len", "kv_type"),
    [pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow) for case in EVERY],
)
def test_the_kernel_compiles_and_its_programs_fit_at_once(
    capability, heads, max_query_len, kv_type
):
    card = CARDS[capability]
    decoder, (*_, layer) = calls(card, *HEADS[heads], max_query_len, kv_type == "fp8")
    kernel, tuning = compile_call(layer, card), decoder.tuning
    assert kernel.spilled_bytes == 0
    assert "mma" in kernel.ptx, "tensor cores"
    assert re.search(r"cp\.async\.cg.*0x10", kernel.ptx), "KV is fetched ahead, 16 bytes at a time"
    resident = min(
        card.shared_bytes // (kernel.shared_bytes + RESERVED_BYTES),
        65536 // (kernel.registers * 32 * tuning.num_warps),
    )
    assert resident >= tuning.programs_per_sm
    # Otherwise a program that attends could wait for tensor memory that a waiting one holds.
    assert resident * kernel.tensor_memory_columns <= 512


@pytest.mark.parametrize(
    "capability", [pytest.param(c, marks=[] if c == 90 else pytest.mark.slow) for c in CARDS]
)
def test_planning_compiles_without_spills(capability):
    _, (*planning, _) = calls(card := CARDS[capability], *HEADS["qwen"], 8, False)
    assert [compile_call(call, card).spilled_bytes for call in planning] == [0, 0]
