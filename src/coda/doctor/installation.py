"""The checks that start no engine: versions, and the seams into vLLM."""

import json
import platform
import subprocess
import sys
from contextlib import suppress
from importlib import metadata

from coda.doctor.report import Findings
from coda.engine.compat import versions


def check_versions(findings: Findings, *, has_gpu: bool) -> bool:
    """Whether Coda would run at all."""
    found = findings.report.versions
    found.update(coda=versions.coda(), vllm=versions.vllm(), python=platform.python_version())
    for name in ("torch", "triton", "numba"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    found["device"] = _gpus() if has_gpu else f"{platform.machine()} CPU"
    listed = ", ".join(f"{name} {version}" for name, version in found.items())
    mismatch = versions.mismatch()
    findings.add(
        "versions", not mismatch, f"{mismatch}: workers run stock." if mismatch else listed
    )
    return not mismatch


def check_seams(findings: Findings) -> None:
    """In a process of its own, which an import may well bring down."""
    command = [sys.executable, "-m", "coda.engine.compat.seams"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    lines = [line for line in done.stdout.splitlines() if line.startswith('{"')]
    if done.returncode or not lines:
        return findings.add("seams", False, f"They cannot be checked: {done.stderr[-300:].strip()}")
    for seam, faults in json.loads(lines[-1]).items():
        findings.add(f"seam: {seam}", not faults, "; ".join(faults))


def _gpus() -> str:
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    return "; ".join(f"{lines.count(line)} x {line}" for line in dict.fromkeys(lines))
