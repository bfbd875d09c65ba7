"""Runs `engine/audit`: does every chunk stored under memory pressure equal fresh KV?"""

import json
import os
import subprocess
import sys
from pathlib import Path

from coda.doctor.report import Findings
from coda.engine.start.additions import CHECK_DRAFTS_VARIABLE
from coda.fleet import local, shared_memory
from coda.settings import DEFAULT_PRESET, PRESETS, Policy

NAME = "stored KV under pressure"


def check(
    findings: Findings,
    vllm_flags: list[str],
    tier_bytes: int,
    scratch: Path,
    served: Policy = PRESETS[DEFAULT_PRESET],
) -> None:
    """`vllm_flags` begin with the model. `scratch` is an empty folder for the disk tier.

    The audit has a policy of its own, but speculates as `served` does.
    """
    if not tier_bytes:
        return findings.skip(NAME, "The tiers are off.")
    result, log = scratch / "result.json", local.log_folder() / "doctor-stored-kv.log"
    with shared_memory.engine_id() as engine_id, log.open("wb") as output:
        words = [str(result), str(tier_bytes), str(scratch), engine_id, *vllm_flags]
        command = [sys.executable, "-m", "coda.engine.audit", *words]
        drafts = {key: served.flat()[key] for key in ("speculation", "max_drafts", "size_drafts")}
        environment = {**os.environ, CHECK_DRAFTS_VARIABLE: json.dumps(drafts)}
        subprocess.run(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
    if not result.exists():
        return findings.add(NAME, False, f"The engine failed. Log: {log}")
    is_ok, detail = json.loads(result.read_bytes())
    if is_ok is None:
        return findings.skip(NAME, detail)
    findings.add(NAME, is_ok, detail)
