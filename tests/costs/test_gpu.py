from dataclasses import replace

import pytest

from coda.costs import estimate, operators
from coda.costs import gpu as gpus
from coda.costs.operators import Operators, attended_pairs
from coda.errors import UserError
from coda.sim.estimates import DEPLOYMENTS

OWN = """memory_gib = 79.6
memory_gb_per_s = 3350
bf16_tflops = 989
compute_capability = 9.0
multiprocessors = 132
pcie_gb_per_s = 63
link_gb_per_s = 450
"""


@pytest.mark.parametrize("name", ["RTX PRO 6000", "rtx_pro_6000", "NVIDIA RTX-Pro-6000"])
def test_a_gpu_is_found_however_its_name_is_spelled(name):
    assert gpus.find(name).name == "rtx-pro-6000"


def test_a_users_gpu_gets_a_roofline_near_the_measured_times_and_says_so(tmp_path):
    (path := tmp_path / "mine.toml").write_text(OWN.replace("\n", "\r\n"), "utf-8-sig")
    own, h100 = Operators.of(gpus.find(str(path))), Operators.of(gpus.find("h100"))
    assert own.gpu == replace(h100.gpu, name=str(path))
    shape = DEPLOYMENTS["h100-qwen3-30b"].shape
    roofline_ms, measured_ms = (
        estimate.step_costs(shape, each, 1, has_fa2=False).step_ms([60_000] * 8)
        for each in (own, h100)
    )
    assert roofline_ms == pytest.approx(measured_ms, rel=0.2)
    assert "roofline" in estimate.basis(own) and "roofline" not in estimate.basis(h100)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (OWN.replace("bf16_tflops", "tflops"), "missing required field `bf16_tflops`"),
        (OWN.replace("3350", "0"), "memory_gb_per_s"),
        (OWN.replace("3350", "nan"), "memory_gb_per_s"),
        (OWN.replace("9.0", '"nine"'), "compute_capability"),
        ("memory_gib = ", "Invalid value"),
        ("#" * 100_000, "over 64 KiB"),
    ],
    ids=range(6),
)
def test_a_mistake_in_a_gpu_file_is_named(tmp_path, text, message):
    (path := tmp_path / "mine.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        gpus.find(str(path))


def test_no_fitted_rate_passes_the_datasheet():
    for name, table in operators.table().gpus.items():
        fastest = max(rates.gb_per_s for rates in table.values())
        assert 0.7 < fastest / gpus.known()[name].memory_gb_per_s <= 1


@pytest.mark.parametrize("reach", [None, 50, 120, 500])
def test_pairs_are_those_of_a_causal_mask(reach):
    counted = sum(min(100 + i + 0.5, reach or 1e9) for i in range(60))
    assert attended_pairs(60, 100, reach) == counted
