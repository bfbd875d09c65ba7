from pathlib import Path

from tests.kernels.triton_process import run_checks


def test_the_gpu_backends_divide_steps_or_fall_back():
    run_checks(Path(__file__).with_name("gpu_checks.py"))
