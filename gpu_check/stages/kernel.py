"""The Triton kernel: its tests, its launch parameters and its benchmark.

Without a card they run in Triton's interpreter, which shows wrong results but no timings.
"""

import os

import pytest

from gpu_check import host
from gpu_check.stage_run import NEEDS_CARD, StageRun

POOL_BYTES = 2 << 30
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
    """It also fills Triton's cache, so that `benchmark`, which runs alone, compiles little."""
    device = _device(run)
    from benchmarks.attention import sweep

    [batch] = sweep.batches(device, POOL_BYTES // 8 if run.has_gpu else INTERPRETED_POOL_BYTES, [4])
    candidates = sweep.tunings(device)[:: 1 if run.has_gpu else 17]
    right = sweep.checked_launches(batch, candidates)
    detail = f"{len(right)} of {len(candidates)} fit this device, and each equals float64."
    run.add("launch parameters", candidates[0] in right, detail)


def benchmark(run: StageRun) -> None:
    device = _device(run)
    import torch

    from benchmarks.attention import decode, sweep

    if not run.has_gpu:
        rows = sweep.sweep(
            sweep.batches(device, INTERPRETED_POOL_BYTES, [4]), sweep.tunings(device)[:2], 1
        )
        run.add("the sweep's code, interpreted", len(rows) == 2, "Its timings mean nothing.")
        return run.skip("timings", NEEDS_CARD)
    with torch.inference_mode():
        figures = decode.benchmark(device, torch.bfloat16, quick=True)
        run.figure("benchmark", figures)
        detail = f"Each equals float64. Balanced: {figures['roofline_share']:.0%} of the roofline."
        run.add("variants", bool(figures["batches"]), detail)
        rows = sweep.sweep(sweep.batches(device, POOL_BYTES), sweep.tunings(device))
        run.figure("sweep", rows)
        run.add("sweep", len(rows) > 1, f"The fastest of {len(rows)}: {rows[0]}")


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
