import pytest

from coda.errors import UserError
from coda.fleet.devices import divide_cores, divide_gpus, gpus

EIGHT = list("01234567")


def visible(shares):
    return [(share.environment["CUDA_VISIBLE_DEVICES"], *share.flags[1:]) for share in shares]


def test_gpus_are_divided_by_powers_of_two():
    assert visible(divide_gpus(2, EIGHT, [])) == [("0,1,2,3", "4"), ("4,5,6,7", "4")]
    assert visible(divide_gpus(3, EIGHT, [])) == [("0,1", "2"), ("2,3", "2"), ("4,5", "2")]


@pytest.mark.parametrize(
    "flags", [["-tp", "2"], ["--tensor-parallel-size=2", "--trust-remote-code"]]
)
def test_the_users_tensor_parallelism_is_kept(flags):
    assert visible(divide_gpus(2, EIGHT, flags)) == [("0,1",), ("2,3",)]


def test_too_few_gpus_are_reported():
    with pytest.raises(UserError, match="3 workers need 12 GPUs, and 8 are visible"):
        divide_gpus(3, EIGHT, ["-tp", "2", "-pp", "2"])


def test_cores_are_divided_and_shared_when_too_few():
    assert [share.cores for share in divide_cores(2, [0, 1, 4, 5, 6])] == [(0, 1), (4, 5)]
    assert [share.cores for share in divide_cores(3, [0, 1])] == [(0,), (1,), (0,)]


@pytest.mark.parametrize(("mask", "found"), [(None, ["0", "1"]), ("1", ["1"]), ("", [])])
def test_gpus_come_from_the_driver_and_the_environment(tmp_path, monkeypatch, mask, found):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a\necho GPU-b\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if mask is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert gpus() == found
