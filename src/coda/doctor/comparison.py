"""Greedy output of `coda worker` against that of `vllm serve`, one server at a time."""

import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp

from coda import wire
from coda.doctor import outputs
from coda.doctor.outputs import Answer, difference
from coda.doctor.report import Findings
from coda.doctor.server import Server, serving
from coda.engine.start.additions import CHECK_TOKENS_VARIABLE
from coda.engine.start.launch import STOCK
from coda.errors import UserError

EXACT = 1e-3
"""In log-probability. Float32 sums in another order differ by a hundredth of this."""
ROUNDED = 0.25
"""Two steps of a bfloat16 logit near 20."""
NOISE_FACTOR = 4
DRAFTS = "drafts"

_HITS = "vllm:prompt_tokens_cached_by_source_total", "source"
_SOURCES = {"GPU": "device", "DRAM": "host", "disk": "disk"}
_FAULTS = (UserError, aiohttp.ClientError, TimeoutError, LookupError, ValueError)


@dataclass(frozen=True, kw_only=True)
class Subject:
    vllm_flags: list[str]
    """The model first."""
    coda_flags: list[str]
    has_gpu: bool
    logs: Path


@dataclass(frozen=True)
class _Reference:
    prompts: list[list[int]]
    answers: list[Answer]
    tolerance: float
    longer: "_Reference | None" = None
    """Longer answers to some short prompts, for the check of drafts."""


class Comparison:
    """On a GPU there are two. The batch-invariant one holds the scheduler and the tiers to the
    exact output, but keeps Coda's attention out. The other is as served, rounding included.
    """

    def __init__(self, subject: Subject, findings: Findings, *, is_invariant: bool) -> None:
        self._subject, self._findings, self._is_invariant = subject, findings, is_invariant
        self._suffix = " (batch-invariant)" * is_invariant
        self._environment = {"VLLM_BATCH_INVARIANT": "1"} if is_invariant else {}

    async def run(self) -> None:
        subject, stage = self._subject, "stock vLLM"
        log = subject.logs / f"doctor-stock{'-invariant' * self._is_invariant}.log"
        try:
            command = [*STOCK, *subject.vllm_flags]
            async with serving(command, self._environment, log, self._note) as stock:
                reference = await self._ask_stock(stock)
            stage, log = "Coda", log.with_name(log.name.replace("stock", "coda"))
            command = [sys.executable, "-m", "coda.cli", "worker", *subject.vllm_flags]
            command += subject.coda_flags
            # With room for little more than the longest context, the worker queues and evicts.
            longest = len(reference.prompts[0]) + outputs.OUTPUT_TOKENS
            environment = {**self._environment, CHECK_TOKENS_VARIABLE: str(longest)}
            async with serving(command, environment, log, self._note) as coda:
                await self._ask_coda(coda, reference)
        except _FAULTS as fault:
            cause = f"{str(fault) or type(fault).__name__}".splitlines()[0] + f" Log: {log}"
            if self._is_invariant and stage != "Coda":  # Not every model and GPU can be.
                self._findings.skip(stage + self._suffix, cause)
            else:
                self._add(stage, False, cause)

    async def _ask_stock(self, server: Server) -> _Reference:
        """The tolerance comes from how far stock differs from itself, alone and from its cache."""
        prompts = outputs.prompts(await server.max_tokens())
        answers = await server.generate(prompts)
        again = [(await server.generate([prompt]))[0] for prompt in prompts[:4]]
        noise = difference(answers[:4], again).distance
        is_rounded = self._subject.has_gpu and not self._is_invariant
        tolerance = max(ROUNDED if is_rounded else EXACT, NOISE_FACTOR * noise)
        other = await server.generate([outputs.with_other_start(prompts[0])])
        signal = difference(answers[:1], other).distance
        detail = f"It differs from itself by {noise:.2g}, and a wrong context "
        detail += "shows." if signal > tolerance else "would not show. Are the weights real?"
        self._add("stock vLLM", signal > tolerance, detail)
        short, num_tokens = prompts[1:6:2], min(outputs.DRAFTED_TOKENS, len(prompts[0]) // 3)
        longer = _Reference(short, await server.generate(short, num_tokens), tolerance)
        return _Reference(prompts, answers, tolerance, longer)

    async def _ask_coda(self, server: Server, reference: _Reference) -> None:
        prompts = reference.prompts
        self._compare("mixed-length batch", reference, await server.generate(prompts))
        ends = [{"session": str(i), "tools": ["Bash"] * (i % 2)} for i in range(len(prompts))]
        await server.call(wire.ROUND_ENDS_PATH, ends)
        self._compare("the batch again, after eviction", reference, await server.generate(prompts))
        keyless = await server.status_without_key(wire.SNAPSHOT_PATH)
        self._add("key", keyless == 401, f"A request without it gets HTTP {keyless}.")

        status = await server.status()
        failed = ", ".join(status.failed)
        self._add("policies", not failed, failed and f"An exception has turned off: {failed}.")
        if reference.longer and status.mechanisms.get("drafts", "off") != "off":
            await self._verify_drafts(server, reference.longer)
        if status.mode == wire.ACTIVE:
            await self._reuse(server, reference, status)
        if not self._is_invariant:
            self._judge_template(status.chat_template or wire.TemplateVerdict(detail="It is off."))
            await self._describe(server, status)

    def _judge_template(self, verdict: wire.TemplateVerdict) -> None:
        if verdict.keeps_prefix:
            self._add("chat template", True, verdict.detail)
        elif verdict.keeps_prefix is None:
            self._findings.skip("chat template", verdict.detail)
        else:
            self._findings.warn("chat template", verdict.detail)

    async def _verify_drafts(self, server: Server, reference: _Reference) -> None:
        """Most of the first answers' drafts are wrong. The second ones copy the first."""
        before, num_tokens = await server.snapshot(), len(reference.answers[0])
        answers = await server.generate(reference.prompts, num_tokens)
        answers += await server.generate(reference.prompts, num_tokens)
        then, now = (s.drafts or wire.Drafts() for s in (before, await server.snapshot()))
        verified, accepted = now.verified - then.verified, now.accepted - then.accepted
        counts = f" {accepted:,} of {verified:,} {now.method} drafts were accepted."
        twice = replace(reference, answers=reference.answers * 2)
        if 0 < accepted < verified or difference(twice.answers, answers).distance > twice.tolerance:
            self._compare(DRAFTS, twice, answers, counts)
        else:
            why = f"It needs both accepted and rejected drafts.{counts}"
            self._findings.skip(DRAFTS + self._suffix, why)

    async def _reuse(self, server: Server, reference: _Reference, status: wire.Status) -> None:
        [prompt, *_] = reference.prompts
        await server.generate([prompt])
        snapshot = await server.snapshot()
        if snapshot.knows_sessions:
            found = snapshot.sessions.get("0", wire.Residency()).gpu_tokens
            self._add("snapshots", found > 0, f"{found:,} of {len(prompt):,} tokens are found.")
        # Under its own preset, the worker may rightly recompute what it could read from disk.
        await server.switch("vllm")
        for tier in _SOURCES:
            is_on = tier == "GPU" or tier.lower() in status.mechanisms["tiers"]
            if is_on and snapshot.knows_sessions:
                await self._restore(server, reference, tier)
            else:
                self._findings.skip(f"reuse from {tier}{self._suffix}", "It is off.")
        now = await server.status()
        is_switched = (now.preset, now.mode) == ("vllm", wire.ACTIVE)
        self._add("switch", is_switched, f"From {status.preset} to {now.preset}, {now.mode}.")

    async def _restore(self, server: Server, reference: _Reference, tier: str) -> None:
        if tier != "GPU":
            await server.forget(dram=tier == "disk")
        before = await server.counts(*_HITS)
        answers = await server.generate(reference.prompts[:1])
        hits = (await server.counts(*_HITS) - before)[_SOURCES[tier]]
        if hits:
            self._compare(f"reuse from {tier}", reference, answers, f" {hits:,} were reused.")
        else:
            self._add(f"reuse from {tier}", False, "Nothing was read from it. Is it too small?")

    async def _describe(self, server: Server, status: wire.Status) -> None:
        steps: Counter[str] = +await server.counts("coda_worker_attention_steps_total", "plan")
        ran = ", ".join(f"{plan} in {count:,} steps" for plan, count in steps.items())
        active = {"preset": status.preset, **status.mechanisms, "attention": ran or "vLLM's own"}
        self._findings.report.active = active
        for note in status.notes:
            self._findings.note(note)
        if self._subject.has_gpu and not steps:
            self._findings.note("Coda's attention kernel did not run. Try --attention balanced.")

    def _compare(
        self, name: str, reference: _Reference, answers: list[Answer], more: str = ""
    ) -> None:
        found = difference(reference.answers[: len(answers)], answers)
        detail = (
            f"{found.num_equal} of {found.num_tokens} tokens are equal; log-probabilities differ "
            f"by {found.distance:.2g} (allowed: {reference.tolerance:.2g}).{more}"
        )
        self._add(name, found.distance <= reference.tolerance, detail)

    def _add(self, name: str, is_ok: bool, detail: str) -> None:
        self._findings.add(name + self._suffix, is_ok, detail)

    def _note(self, line: str) -> None:
        line = line.removeprefix(": ")
        said_elsewhere = "Switched", "KV is also kept", wire.TEMPLATE_LOG_PREFIX
        if not (self._is_invariant or line.startswith(said_elsewhere)):
            self._findings.note(line)
