"""The card, the versions, and where they differ from those that Coda is locked to."""

import json
import platform
import subprocess
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from coda.fleet import devices

ROOT = Path(__file__).resolve().parents[1]
MANIFEST = "pack.json"
"""The packer writes it into the root of the copy."""
_PACKAGES = ("coda-serve", "vllm", "torch", "triton", "transformers", "flashinfer-python", "numba")


def card() -> str | None:
    """The name, memory and driver of the first visible GPU, which is the one that is checked."""
    if not (gpus := devices.gpus()):
        return None
    fields = "--query-gpu=name,memory.total,driver_version"
    command = ["nvidia-smi", f"--id={gpus[0].name}", fields, "--format=csv,noheader"]
    answer = subprocess.run(command, capture_output=True, text=True)
    return answer.stdout.strip() if answer.returncode == 0 else gpus[0].name


def installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def commit() -> str:
    if (ROOT / MANIFEST).exists():
        return json.loads((ROOT / MANIFEST).read_text())["commit"]
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()


def versions() -> dict[str, str]:
    found = {name: installed(name) or "absent" for name in _PACKAGES}
    return {"commit": commit(), "python": platform.python_version(), **found}


def stand_ins() -> list[str]:
    """What the pack leaves out, and each requirement of vLLM that is not met."""
    manifest = ROOT / MANIFEST
    lines = json.loads(manifest.read_text())["stand_ins"] if manifest.exists() else []
    for wanted in map(Requirement, metadata.requires("vllm") or ()):
        if wanted.marker and not wanted.marker.evaluate({"extra": ""}):
            continue
        if (version := installed(wanted.name)) is None:
            lines.append(f"{wanted.name}, which vLLM requires, is absent.")
        elif not wanted.specifier.contains(version, prereleases=True):
            lines.append(f"{wanted.name} {version} stands in for vLLM's {wanted.specifier}.")
    return lines
