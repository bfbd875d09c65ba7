"""Records that `coda doctor` has passed suffix drafts for a model with recurrent layers.

Users of vLLM have reported corrupted tool calls from model-free drafts on such models. A voucher
holds for one model, one kind of device and driver, and one version each of Coda and vLLM.
"""

import hashlib
import os
import platform
import shutil
import subprocess
from pathlib import Path

import msgspec

from coda.engine.compat import support, versions
from coda.files import write_whole
from coda.settings import home

VERSION = 1


def has(model: str) -> bool:
    """Under the doctor's own trial, every model has one."""
    return bool(os.environ.get(support.TRIAL_VARIABLE)) or path(model).exists()


def record(model: str, *, has_passed: bool) -> None:
    """A failure withdraws the voucher of an earlier run."""
    if has_passed:
        path(model).parent.mkdir(parents=True, exist_ok=True)
        write_whole(path(model), msgspec.json.encode(_facts(model)))
    else:
        path(model).unlink(missing_ok=True)


def path(model: str) -> Path:
    """The name stands for all that the voucher holds for. The contents are only for people."""
    digest = hashlib.sha256(msgspec.json.encode(_facts(model))).hexdigest()
    return home() / "vouchers" / f"drafts-{digest[:16]}.json"


def gpu_names() -> list[str]:
    """Each of this host's GPUs, with its driver's version."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return subprocess.run(command, capture_output=True, text=True).stdout.splitlines()


def _facts(model: str) -> dict[str, object]:
    return {
        "version": VERSION,
        "model": str(Path(model).resolve()) if Path(model).exists() else model,
        "devices": sorted(set(gpu_names())) or [platform.machine()],
        "coda": versions.coda(),
        "vllm": versions.vllm(),
    }
