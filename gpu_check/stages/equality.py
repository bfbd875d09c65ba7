"""Coda's output against stock vLLM's, with evidence that each mechanism really ran.

The doctor's comparison covers eviction and the restores from DRAM and disk. Its answers are short,
and rounding may end a comparison at the first near tie. So the batches for the attention plan and
for pauses force every output token, and each step's likeliest token is compared to the very end.
"""

import asyncio
import json
import os
import pickle
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from coda.doctor import outputs, stored_kv
from coda.doctor.comparison import DRAFTS, Comparison, Subject, _Reference
from coda.doctor.outputs import Answer, Step
from coda.doctor.server import Server, serving
from coda.engine.start.additions import CHECK_TOKENS_VARIABLE
from coda.engine.start.launch import STOCK
from coda.errors import UserError
from coda.fleet.local import log_folder
from coda.settings import DEFAULT_PRESET, PRESETS, Speculation
from gpu_check.runner import log_path
from gpu_check.stage_run import StageRun
from gpu_check.stages import models
from testkit.servers import CODA
from tests.engine.attention.profiles import always_splitting, write_profile

PROBE = "--worker-extension-cls=gpu_check.stages.probe.Probe"
PAUSING = ("--slo-ttft=60", "--slo-tbt-ms=1000000", "--max-wait-ms=10", "--patience=0")
"""Every running request has time to spare, and every waiting one is soon overdue."""
FORCED_TOKEN = 7
TAIL_STEPS = 8


@dataclass(frozen=True)
class Batch:
    prompts: list[list[int]]
    num_tokens: int

    async def ask(self, server: Server) -> list[Answer]:
        """All at once. A step's token is the likeliest one, and not the one that was forced."""
        return await asyncio.gather(*(self._ask(server, prompt) for prompt in self.prompts))

    async def ask_in_turn(self, server: Server) -> list[Answer]:
        """The others arrive while the first decodes, which is when it can be paused for them."""
        first = asyncio.create_task(self._ask(server, self.prompts[0]))
        while not (first.done() or (await server.snapshot()).decode_lengths):
            await asyncio.sleep(0.005)
        return await asyncio.gather(first, *(self._ask(server, p) for p in self.prompts[1:]))

    async def _ask(self, server: Server, prompt: list[int]) -> Answer:
        body = {"prompt": prompt, "max_tokens": self.num_tokens, "logprobs": outputs.TOP_TOKENS}
        body |= {"allowed_token_ids": [FORCED_TOKEN], "temperature": 0}
        [choice] = json.loads(await server.call("/v1/completions", body))["choices"]
        return [Step(max(top, key=top.get), top) for top in choice["logprobs"]["top_logprobs"]]


class Doctor(Comparison):
    """The doctor's questions, for servers that the check starts itself."""

    ask_stock, ask_coda = Comparison._ask_stock, Comparison._ask_coda

    def __init__(self, run: StageRun) -> None:
        subject = Subject(vllm_flags=[], coda_flags=[], has_gpu=run.has_gpu, logs=run.logs)
        super().__init__(subject, run, is_invariant=False)


@dataclass(frozen=True)
class Stock:
    """What the stock stage leaves for the others."""

    reference: _Reference
    forced: dict[str, list[Answer]]
    configuration: dict[str, str]
    is_sensitive: bool
    """A wrong context changes each answer by more than the tolerance."""


def batches(window: int) -> dict[str, Batch]:
    """The first decodes together, as cohorts need. No two of the second fit in memory."""

    def prompts(*shares: float) -> list[list[int]]:
        return [outputs.prompt(int(window * s), seed=1000 + int(100 * s)) for s in shares]

    return {
        "plan": Batch(prompts(0.12, 0.02, 0.08, 0.03, 0.05), min(64, window // 32)),
        "pauses": Batch(prompts(0.7, 0.65), min(1024, window // 6)),
    }


def step_distance(expected: list[Answer], found: list[Answer]) -> float:
    """The doctor's distance, with each step taken as an answer of its own."""

    def steps(answers: list[Answer]) -> list[Answer]:
        return [[step] for answer in answers for step in answer]

    return outputs.difference(steps(expected), steps(found)).distance


async def stock(run: StageRun, kind: str) -> None:
    engine = models.Engine(run, kind)
    (run.work / f"{kind}.stock").unlink(missing_ok=True)
    models.write(kind, engine.folder, has_gpu=run.has_gpu)
    try:
        found = await _ask_stock(run, engine)
    except UserError as error:
        if not (run.has_gpu and kind == "full") or run.report.checks:  # The hybrid never compiles.
            raise
        # An older PyTorch may be unable to compile this vLLM, which says nothing about Coda.
        engine.avoid_compiling(str(error).splitlines()[0])
        found = await _ask_stock(run, engine)
    (run.work / f"{kind}.stock").write_bytes(pickle.dumps(found))


async def _ask_stock(run: StageRun, engine: models.Engine) -> Stock:
    async with _serving(run, engine, STOCK) as server:
        reference, forced = await Doctor(run).ask_stock(server), {}
        for name, batch in batches(engine.window).items():
            forced[name] = await batch.ask(server)
            wrong = Batch([outputs.with_other_start(batch.prompts[0])], batch.num_tokens)
            [right, *_], [other] = forced[name], await wrong.ask(server)
            signal = step_distance([right[-TAIL_STEPS:]], [other[-TAIL_STEPS:]])
            detail = (
                f"It moves the last steps by {signal:.2g} (allowed: {reference.tolerance:.2g})."
            )
            run.add(f"a wrong context shows: {name}", signal > reference.tolerance, detail)
        run.figure("engine", await _probe(server, "engine"))
        return Stock(reference, forced, await _probe(server, "configuration"), run.report.ok)


async def coda(run: StageRun, kind: str, plan: str, speculation: str = "off") -> None:
    engine = models.Engine(run, kind)
    if not (path := run.work / f"{kind}.stock").exists():
        return run.add("stock vLLM's answers", False, f"The stage {kind}-stock has left none.")
    stock: Stock = pickle.loads(path.read_bytes())
    run.add("a wrong context would show", stock.is_sensitive, f"See the stage {kind}-stock.")
    os.environ[CHECK_TOKENS_VARIABLE] = str(engine.window * 3 // 4 + outputs.OUTPUT_TOKENS)
    with TemporaryDirectory(dir=run.work) as disk:
        flags = [f"--attention={plan}", f"--speculation={speculation}", *PAUSING]
        flags += engine.tier_flags(disk)
        if not run.has_gpu:  # As in the doctor: the CPU's drafter would cut the wrong drafts.
            flags.append("--no-size-drafts")
        if plan == "cohorts":
            flags.append(f"--profile={_splitting_profile(run, stock.configuration)}")
        async with _serving(run, engine, [*CODA, "worker"], *flags) as server:
            run.figure("engine", await _probe(server, "engine"))
            counts = {}
            for name, batch in batches(engine.window).items():
                before = await _counts(server)
                ask = batch.ask_in_turn if name == "pauses" else batch.ask
                distance = step_distance(stock.forced[name], await ask(server))
                counts[name] = await _counts(server) - before
                allowed = stock.reference.tolerance
                detail = f"Log-probabilities differ by {distance:.2g} (allowed: {allowed:.2g})."
                run.add(f"equal at every step: {name}", distance <= allowed, detail)
            run.figure("counts", counts)
            _check_counts(run, plan, counts["plan"], counts["pauses"])
            await Doctor(run).ask_coda(server, stock.reference)
    passed = {check.name for check in run.report.checks if check.result == "ok"}
    # The doctor skips a tier that is off. Here both must be on.
    run.add("both tiers were read", {"reuse from DRAM", "reuse from disk"} <= passed)
    if speculation != "off":
        run.add("drafts were accepted and rejected", DRAFTS in passed)


def _check_counts(run: StageRun, plan: str, steps: Counter[str], paused: Counter[str]) -> None:
    """Each count is of the batch that was compared, and of nothing else."""
    if plan == "whole":  # On a GPU that is vLLM's own backend, which counts no steps.
        divided = steps["balanced"] + steps["cohorts"]
        run.add("the plan ran", not divided, f"{divided} steps were divided.")
    else:
        run.add("the plan ran", steps[plan] > 0, f"{steps[plan]} steps ran as {plan}.")
    detail = f"{paused['pauses']} pauses, and {paused['host']:,} tokens read from DRAM."
    run.add("requests were paused", paused["pauses"] > 0, detail)
    # Cohorts are chosen in Python, so only the pieces between their layers are graphs.
    for name, key in {
        "CUDA graphs": "graph_replays" if plan == "cohorts" else "full_graph_steps",
        "asynchronous scheduling": "asynchronous_steps",
    }.items():
        run.add_on_card(
            name, bool(steps[key] and paused[key]), f"{key}: {steps[key]}, {paused[key]}."
        )


def audit(run: StageRun, kind: str, memory: str = "", speculation: str = "auto") -> None:
    """The doctor's audit: under memory pressure, every stored chunk equals fresh KV."""
    engine = models.Engine(run, kind)
    home = run.work / f"{run.name}.home"  # Audits run side by side, and each leaves a log there.
    os.environ.update(engine.environment(), CODA_HOME=str(home))
    flags = engine.flags(is_served=memory == "served")
    with TemporaryDirectory(dir=run.work) as scratch:
        drafts = {"speculation": Speculation(speculation), "size_drafts": run.has_gpu}
        served = PRESETS[DEFAULT_PRESET].override(**drafts)
        stored_kv.check(run, flags, engine.dram_bytes, Path(scratch), served)
    print((log_folder() / "doctor-stored-kv.log").read_text(errors="replace"))


def _serving(run: StageRun, engine: models.Engine, program, *flags: str):
    """The server writes to the stage's own log, whose end the report keeps after a failure."""
    command = [*program, *engine.flags(), PROBE, *flags]
    return serving(command, engine.environment(), log_path(run.logs, run.name), run.note)


async def _probe(server: Server, what: str) -> dict:
    answer = await server.call("/collective_rpc", {"method": f"probed_{what}"})
    return json.loads(answer)["results"][0]


async def _counts(server: Server) -> Counter[str]:
    """Steps by plan, cached tokens by tier, pauses, and the calls that the probe counts."""
    counts = Counter(await _probe(server, "calls"))
    counts += await server.counts("coda_worker_attention_steps_total", "plan")
    counts += await server.counts("vllm:prompt_tokens_cached_by_source_total", "source")
    counts["pauses"] = int((await server.samples("coda_worker_pauses_total"))[0].value)
    return counts


def _splitting_profile(run: StageRun, configuration: dict[str, str]) -> Path:
    run.stand_in("A made-up profile forces cohorts, which a measured one might never choose.")
    return write_profile(run.work / f"{run.name}.profile.json", configuration, always_splitting())
