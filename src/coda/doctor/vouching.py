"""Turns on what stays off until the doctor has seen it work: Coda's parts on a vLLM that it was not
tested with, and suffix drafts on a model with recurrent layers.
"""

from collections import defaultdict

from coda.doctor import stored_kv
from coda.doctor.comparison import DRAFTS
from coda.doctor.report import Findings, Result
from coda.engine.compat import support
from coda.engine.compat.parts import PARTS
from coda.engine.start import draft_vouchers
from coda.settings import Admission, Reclaim

_OWN_CHECKS = {
    "dram": ("reuse from DRAM", stored_kv.NAME),
    "disk": ("reuse from disk",),
    "drafts": (DRAFTS,),
    "telemetry": ("snapshots", "switch"),
}
"""These fail one part. Any other failure may be any part's fault, so it vouches for nothing."""


def vouch_for_drafts(findings: Findings, model: str) -> None:
    """With drafts on, every check tests them, so any failure counts against them."""
    report, active = findings.report, defaultdict(str, findings.report.active)
    if not report.ok and draft_vouchers.path(model).exists():
        draft_vouchers.record(model, has_passed=False)
        findings.note("An earlier run had passed this model's suffix drafts. They are off again.")
    if not ("mamba" in active["layout"] and active["drafts"].startswith("suffix")):
        return
    if report.ok and any(c.name == DRAFTS and c.result is Result.OK for c in report.checks):
        draft_vouchers.record(model, has_passed=True)
        findings.note(
            "Suffix drafts have passed, and this model's workers use them from their next start. "
            f"To undo that, delete {draft_vouchers.path(model)}."
        )
    else:
        findings.note(
            "Suffix drafts were on for these checks, and stay off for this model's workers. "
            "To check without them, give --speculation off."
        )


def vouch(findings: Findings, tried: set[str], *, has_gpu: bool) -> None:
    """A part that this run did not exercise keeps the verdict of an earlier run."""
    report = findings.report
    passed = {check.name for check in report.checks if check.result is Result.OK}
    failed = {c.name.partition(" (")[0] for c in report.checks if c.result is Result.FAILED}
    active = defaultdict(str, report.active)
    is_exercised = {
        **{part: passed.issuperset(names) for part, names in _OWN_CHECKS.items()},
        "admission": active["admission"] not in (Admission.FIFO, Admission.CACHE_AWARE),
        "reclaim": active["reclaim"] != Reclaim.LRU,
        "pauses": active["pause"] == "on",
        "classes": active["classes"] == "on",
        "prefetch": active["prefetch"] == "on",
        # Only recurrent layers show whether stores are kept in order.
        "hybrid": "mamba" in active["layout"] and stored_kv.NAME in passed,
        "attention": has_gpu and " steps" in active["attention"],
        "prompts": active["tokenizer"] == "fastokens",
        "lora": False,  # No check loads an adapter.
        "remote": False,  # No check has a second worker.
    }
    parts = {part for part in tried if is_exercised.get(part, True)} | support.vouched()
    parts -= {part for part, names in _OWN_CHECKS.items() if failed.intersection(names)}
    if failed.difference(*_OWN_CHECKS.values()):
        parts = set()
    off = support.with_dependents(dict.fromkeys(PARTS, ()), trusted=parts & tried)
    report.vouched = [part for part in PARTS if part not in off]
    support.vouch(report.vouched)
    findings.note(
        f"Vouched for {', '.join(report.vouched) or 'no part'}, in {support.voucher_path()}. "
        "Workers that start with this file run those parts; delete it to undo."
    )
