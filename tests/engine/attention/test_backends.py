from pathlib import Path

import pytest

from tests.kernels.triton_process import run_checks


@pytest.mark.live
def test_the_live_engine_gives_the_same_output_under_each_plan():
    run_checks(Path(__file__).with_name("live_checks.py"), interpret=False)


def test_the_gpu_backends_divide_steps_or_fall_back():
    run_checks(Path(__file__).with_name("gpu_checks.py"))
