from pathlib import Path

import pytest
import torch

from tests.kernels.triton_process import run_checks


@pytest.mark.skipif(torch.cuda.is_available(), reason="the mocked driver would meet a real one")
def test_vllm_accepts_what_coda_chooses_on_each_card():
    run_checks(Path(__file__).with_name("cuda_checks.py"))
