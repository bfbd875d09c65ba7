"""Which parts of Coda run on the installed vLLM.

On the tested release all do. On one of its patch releases, those whose seams hold. On any other,
those that `coda doctor` has also vouched for, by comparing their output with stock vLLM's.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path

import msgspec

from coda.engine.compat import seams, versions
from coda.engine.compat.parts import PARTS
from coda.engine.log import logger
from coda.files import write_whole
from coda.settings import home

TRIAL_VARIABLE = "CODA_CHECK_UNVOUCHED"
"""Set by checks only: every part whose seams hold is on, as if the doctor had vouched for it."""
VOUCHER_VERSION = 1


class Voucher(msgspec.Struct, kw_only=True):
    version: int
    parts: list[str]


def voucher_path() -> Path:
    """A voucher holds for one version of Coda on one build of vLLM."""
    return home() / "vouchers" / f"coda-{versions.coda()}-vllm-{versions.vllm()}.json"


def vouched() -> set[str]:
    """A voucher that cannot be read vouches for nothing."""
    try:
        voucher = msgspec.json.decode(voucher_path().read_bytes(), type=Voucher)
    except FileNotFoundError:
        return set()
    except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
        logger.warning("Cannot read %s (%s). Run `coda doctor` again.", voucher_path(), error)
        return set()
    return set(voucher.parts) if voucher.version == VOUCHER_VERSION else set()


def vouch(parts: Collection[str]) -> None:
    voucher = Voucher(version=VOUCHER_VERSION, parts=[part for part in PARTS if part in parts])
    voucher_path().parent.mkdir(parents=True, exist_ok=True)
    write_whole(voucher_path(), msgspec.json.encode(voucher))


def refusal() -> str | None:
    """Why no part of Coda may run, as far as that is known without importing vLLM."""
    if "scheduler" in _trusted():
        return None
    return f"{versions.mismatch()}, for which `coda doctor` has not vouched"


def off() -> dict[str, str]:
    """The parts that are off, and why. On an untested release this imports vLLM."""
    if versions.is_tested():
        return {}
    if reason := refusal():
        return dict.fromkeys(PARTS, reason)
    return with_dependents(_faults(), _trusted())


def with_dependents(
    faults: Mapping[str, Sequence[str]], trusted: Collection[str]
) -> dict[str, str]:
    """The parts that lack a seam, are not trusted, or need such a part; and why."""
    reasons: dict[str, str] = {}
    for name, part in PARTS.items():
        if faults[name]:
            reasons[name] = f"in vLLM {versions.vllm()}, {faults[name][0]}"
        elif lacking := [need for need in part.needs if need in reasons]:
            reasons[name] = f"it needs the part `{lacking[0]}`"
        elif name not in trusted:
            reasons[name] = f"`coda doctor` has not vouched for it on vLLM {versions.vllm()}"
    return reasons


def describe(reasons: dict[str, str]) -> list[str]:
    return [f"Part `{p}` is off, so {PARTS[p].fallback}: {why}." for p, why in reasons.items()]


def _trusted() -> Collection[str]:
    return PARTS if not versions.mismatch() or os.environ.get(TRIAL_VARIABLE) else vouched()


_faults = cache(seams.faults)
