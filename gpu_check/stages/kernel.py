"""The Triton kernel: its tests, its launch parameters and its benchmark.

Without a card they run in Triton's interpreter, which shows wrong results but no timings.
"""

import os
import pickle
import time

import msgspec
import pytest

from gpu_check import host
from gpu_check.stage_run import NEEDS_CARD, StageRun
from gpu_check.stages import models

POOL_BYTES = 1 << 30
INTERPRETED_POOL_BYTES = 1 << 20


def tests(run: StageRun, *selection: str) -> None:
    """Each test that pytest selects becomes a check."""

    class Recorder:
        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            if report.skipped:
                run.skip(report.head_line, report.longrepr[2])
            elif report.failed or report.when == "call":
                run.add(report.head_line, report.passed, report.longreprtext[-1000:])

    os.chdir(host.ROOT)
    raise SystemExit(pytest.main(["-q", "-p", "no:cacheprovider", *selection], [Recorder()]))


def launched_tests(run: StageRun, path: str) -> None:
    """Tests that launch Triton kernels."""
    if not run.has_gpu:
        run.skip("the same tests compiled, with real graph replay", NEEDS_CARD)
    _device(run)
    tests(run, path)


def check_tunings(run: StageRun) -> None:
    """It also fills Triton's cache, so that `sweep_tunings`, which runs alone, compiles little."""
    device = _device(run)
    from benchmarks.attention import sweep

    pool_bytes = POOL_BYTES // 8 if run.has_gpu else INTERPRETED_POOL_BYTES
    batches = sweep.batches(device, pool_bytes, [(4, 1), (4, 9)])
    candidates = sweep.tunings(batches[0].pool)[:: 1 if run.has_gpu else 25]
    right = [t for t in candidates if all(sweep.checked_launch(batch, t) for batch in batches)]
    detail = f"{len(right)} of {len(candidates)} fit this device, and each equals float64."
    run.add("launch parameters", candidates[0] in right, detail)


def benchmark(run: StageRun) -> None:
    """A goal that is missed is a finding, and does not fail the stage."""
    if not run.has_gpu:
        return run.skip("timings", NEEDS_CARD)
    device = _device(run)
    import torch

    from benchmarks.attention import decode, drafts

    with torch.inference_mode():
        figures = decode.benchmark(device, torch.bfloat16, quick=True)
    run.figure("benchmark", figures)
    goals = "; ".join(f"{goal['name']} {drafts.describe(goal)}" for goal in figures["goals"])
    is_measured = all(goal["value"] is not None for goal in figures["goals"])
    run.add("the goals were measured", is_measured, f"Each variant equals float64. Goals: {goals}.")


def sweep_tunings(run: StageRun) -> None:
    device = _device(run)
    from benchmarks.attention import sweep

    if run.has_gpu:
        batches = sweep.batches(device, POOL_BYTES)
        run.figure("sweep", rows := sweep.sweep(batches, sweep.tunings(batches[0].pool)))
        return run.add("sweep", len(rows) > 1, f"The fastest of {len(rows)}: {rows[0]}")
    batches = sweep.batches(device, INTERPRETED_POOL_BYTES, [(2, 8)])
    rows = sweep.sweep(batches, sweep.tunings(batches[0].pool)[:2], 1)
    run.add("the sweep's code, interpreted", len(rows) == 2, "Its timings mean nothing.")
    run.skip("timings", NEEDS_CARD)


def start_up_check(run: StageRun) -> None:
    """The check that a worker makes at its first start, for the `full` model with seven drafts."""
    if not run.has_gpu:
        return run.skip("the start-up check", NEEDS_CARD)
    device = _device(run)
    import torch
    from vllm import EngineArgs
    from vllm.v1.attention.backends.fa_utils import flash_attn_supports_kv_cache_dtype

    from coda.engine.attention import trial, verdict

    models.write_config("full", folder := run.work / "verdict-model", has_gpu=True)
    drafts = {"method": "suffix", "num_speculative_tokens": 7}
    arguments = EngineArgs(str(folder), skip_tokenizer_init=True, speculative_config=drafts)
    config = pickle.dumps(arguments.create_engine_config())
    for kv_type in ["auto", *["fp8"] * flash_attn_supports_kv_cache_dtype()]:
        shape = trial.Shape("FLASH_ATTN", 32, 4, 128, torch.bfloat16, kv_type)
        request = trial.Request(config, torch.device(device.type, 0), [shape], 64, None)
        began, log = time.monotonic(), run.logs / f"verdict-{kv_type}.log"
        found = verdict.run_check(trial.COMMAND, pickle.dumps(request), log)
        run.figure(kv_type, msgspec.to_builtins(found) | {"seconds": time.monotonic() - began})
        is_right = found.outcome in (verdict.Outcome.PASSED, verdict.Outcome.SLOWER)
        run.add(f"the kernel is right: {kv_type} KV", is_right, f"{found.outcome}: {found.detail}")


def _device(run: StageRun):
    """Call it before Triton is imported, which is when that picks its interpreter."""
    if not run.has_gpu:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
        if host.installed("triton").startswith("3.6."):
            _mend_interpreter(run)
    import torch

    if run.has_gpu and not torch.cuda.is_available():  # Or the tests would pass on the CPU.
        raise SystemExit("nvidia-smi lists a GPU that PyTorch cannot use. Check the driver.")
    return torch.device("cuda" if run.has_gpu else "cpu")


def _mend_interpreter(run: StageRun) -> None:
    """It calls `int` on arrays of one element, which recent releases of NumPy refuse."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = mended
    run.stand_in("Triton 3.6's interpreter is patched to read scalars under a recent NumPy.")
