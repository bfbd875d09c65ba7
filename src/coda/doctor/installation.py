"""The checks that start no engine: versions, and the seams into vLLM."""

import json
import platform
import subprocess
import sys
from contextlib import suppress
from importlib import metadata

from coda.doctor.report import Findings
from coda.engine.compat import support, versions
from coda.engine.compat.parts import PARTS
from coda.engine.start.draft_vouchers import gpu_names

_CHECK_NAMES = {"reclaim": "block pool", "dram": "KV tiers", "lora": "LoRA adapters"}
"""Programs that read `--json` know these parts' checks by these names."""


def check_versions(findings: Findings, *, has_gpu: bool) -> None:
    found = findings.report.versions
    found.update(coda=versions.coda(), vllm=versions.vllm(), python=platform.python_version())
    for name in ("torch", "triton", "numba"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    found["device"] = _gpus() if has_gpu else f"{platform.machine()} CPU"
    listed = ", ".join(f"{name} {version}" for name, version in found.items())
    if mismatch := versions.mismatch():
        return findings.skip("versions", f"{mismatch}. Only the parts that pass here will run.")
    findings.add("versions", True, listed)


def check_seams(findings: Findings) -> set[str]:
    """Returns the parts that can be tried. An import may crash, so it has a process of its own."""
    command = [sys.executable, "-m", "coda.engine.compat.seams"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    lines = [line for line in done.stdout.splitlines() if line.startswith('{"')]
    if done.returncode or not lines:
        findings.add("seams", False, f"They cannot be checked: {done.stderr[-300:].strip()}")
        return set()
    faults = json.loads(lines[-1])
    off = support.with_dependents(faults, trusted=PARTS)
    for part in PARTS:
        name, detail = f"seam: {_CHECK_NAMES.get(part, part)}", "; ".join(faults[part])
        if part in off and part != "scheduler" and not versions.is_tested():
            findings.skip(name, f"The part `{part}` stays off: {detail or off[part]}.")
        else:
            findings.add(name, part not in off, detail or off.get(part, ""))
    return PARTS.keys() - off


def _gpus() -> str:
    lines = gpu_names()
    return "; ".join(f"{lines.count(line)} x {line}" for line in dict.fromkeys(lines))
