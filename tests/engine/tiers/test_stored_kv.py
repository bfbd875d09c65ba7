"""Under memory pressure, every chunk in every tier equals the KV of a fresh computation."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from unittest.mock import patch

import pytest
from vllm import SamplingParams
from vllm.v1.worker.worker_base import WorkerWrapperBase

from coda.engine.audit import pressure
from coda.engine.audit.__main__ import IMPATIENT, audit
from coda.engine.audit.stored_kv import StoredKv
from coda.engine.compat import store_order
from coda.engine.kv.shrink import shrink_pool
from coda.engine.start.additions import read_settings
from coda.engine.tiers.disk import FOLDER
from coda.policy.pausing import Decoder
from coda.settings import PRESETS
from testkit import tiny_architectures
from tests.engine.live import engine_in_process, forget, run, scheduler_of, token_ids, tokens

pytestmark = [pytest.mark.live, pytest.mark.needs("hybrid", "disk")]
MIB = 1 << 20
FLAGS = "--block-size=32", "--max-model-len=512", f"--kv-cache-memory-bytes={16 * MIB}"
SMALL_STEPS = "--max-num-batched-tokens=128", "--max-num-seqs=8"
"""For one of the two workers. The other prefills in one step, which takes many blocks at once."""
LAYOUTS = {
    "full": ("full",),
    "fp8": ("full", "--kv-cache-dtype=fp8"),
    "window and full": ("window and full",),
    "gated delta": ("gated delta",),
    "hits inside a block": ("gated delta", "--prefix-match-unit=16"),
    "every checkpoint": ("gated delta", "--prefix-cache-retention-interval=32"),
}
POLICY = read_settings({"policy": IMPATIENT}).policy


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By architecture: its folder, and the model as transformers runs it."""
    folders = {name: tmp_path_factory.mktemp("model") for name in tiny_architectures.ARCHITECTURES}
    return {name: (str(at), tiny_architectures.write(name, at)) for name, at in folders.items()}


@pytest.fixture(scope="module")
def second_process():
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(1, context) as pool:
        yield pool, manager


def serve_under_pressure(model, flags, disk, seeds, barrier):
    """One of two workers. Each runs its own sessions, then the other's, which have moved to it."""
    tiers = {"dram": 12 * MIB, "disk": disk, "disk_bytes": 256 * MIB}
    with (
        engine_in_process(model, *FLAGS, *flags, policy=POLICY, **tiers) as engine,
        patch.object(Decoder, "is_cheap", lambda *_: True),
    ):
        shrink_pool(scheduler_of(engine), 388)
        outcomes = []
        for seed in seeds:
            barrier.wait(300)
            outcomes.append(pressure.run(engine, 384, num_sessions=10, seed=seed))
        barrier.wait(300)
        stored = StoredKv(engine)
        places = stored.places(request for outcome in outcomes for request in outcome.requests)
        assert scheduler_of(engine).coda.tiers.dram.chunks.keys() <= places.keys()
        verdict = stored.check(places)
        assert scheduler_of(engine).coda.guard.is_sound
        events = scheduler_of(engine).coda.counters["pauses"], sum(o.num_aborted for o in outcomes)
    return verdict, [answer for outcome in outcomes for answer in outcome.answers], events


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_chunk_in_every_tier_equals_fresh_kv(layout, models, second_process, tmp_path):
    (name, *flags), (pool, manager) = LAYOUTS[layout], second_process
    (model, reference), barrier = models[name], manager.Barrier(2)
    other = pool.submit(
        serve_under_pressure, model, [*flags, *SMALL_STEPS], tmp_path, [1, 0], barrier
    )
    other.add_done_callback(lambda done: done.exception() and barrier.abort())
    try:
        ours = serve_under_pressure(model, flags, tmp_path, [0, 1], barrier)
    except BaseException:
        barrier.abort()
        raise
    verdicts, answers, events = zip(ours, other.result(), strict=True)
    for verdict in verdicts:
        assert not verdict.wrong and not verdict.num_unchecked, verdict
    assert all(sum(v.checked[tier] for v in verdicts) > 30 for tier in ("dram", "peer", "disk"))
    assert all(map(sum, zip(*events, strict=True))), "no pause, or no abort"
    if layout != "fp8":
        assert all(tiny_architectures.is_greedy(reference, *pair) for pair in chain(*answers))


@pytest.fixture
def unmended(monkeypatch):
    """vLLM's own order of zeroing and flushing."""
    store_order.install()
    own = WorkerWrapperBase.execute_model.__wrapped__
    monkeypatch.setattr(WorkerWrapperBase, "execute_model", own)


def test_the_doctors_audit_finds_the_blank_chunks_of_vllms_own_order(models, unmended, tmp_path):
    tiers = {"dram": 32 * MIB, "disk": tmp_path, "disk_bytes": 32 * MIB}
    with engine_in_process(models["gated delta"][0], *FLAGS, policy=POLICY, **tiers) as engine:
        is_ok, detail = audit(engine)
    assert is_ok is False and "(0 blank" not in detail, detail


@pytest.mark.parametrize("own_flags", [(), ("--worker-cls=coda.engine.cpu.worker.CodaCpuWorker",)])
def test_a_hybrid_model_short_of_memory_stores_nothing_blank(models, tmp_path, own_flags):
    (model, reference), flags = models["gated delta"], (*FLAGS, "--num-gpu-blocks-override=24")
    tiers = {"dram": 32 * MIB, "disk": tmp_path, "disk_bytes": 64 * MIB}
    prompts = [tokens(416 - n, n) for n in range(8)]
    params = [SamplingParams(temperature=0, max_tokens=n + 1, ignore_eos=True) for n in range(8)]
    with engine_in_process(model, *flags, *own_flags, **tiers) as engine:
        answers = token_ids(run(engine, prompts, params))
        forget(engine)
        prompts = [p + a + tokens(9, "suffix") for p, a in zip(prompts, answers, strict=True)]
        outputs = run(engine, prompts)
    assert all(output.num_cached_tokens >= 384 for output in outputs)
    assert all(any(file.read_bytes()[4096:]) for file in (tmp_path / FOLDER).glob("*.kv"))
    for prompt, answer in zip(prompts, token_ids(outputs), strict=True):
        assert tiny_architectures.is_greedy(reference, prompt, answer)


def test_what_an_unmended_worker_stored_is_served_only_for_other_models(models, tmp_path):
    """Workers find each other's DRAM by the same fingerprint that names the disk's files."""
    tiers = {"dram": 8 * MIB, "disk": tmp_path, "disk_bytes": 64 * MIB}

    def reused(name):
        with engine_in_process(models[name][0], *FLAGS, policy=PRESETS["vllm"], **tiers) as engine:
            return run(engine, [tokens(130, "old")])[0].num_cached_tokens

    with patch.object(store_order, "is_needed", lambda _: False):
        assert [reused("gated delta"), reused("window and full")] == [0, 0]
    assert [reused("gated delta"), reused("window and full")] == [0, 128]


def test_where_the_order_cannot_be_kept_a_hybrid_model_has_no_tiers(models, coda_log):
    executor = "--distributed-executor-backend=vllm.v1.executor.uniproc_executor.UniProcExecutor"
    with engine_in_process(models["gated delta"][0], *FLAGS, executor, dram=8 * MIB) as engine:
        expected = token_ids(run(engine, [tokens(130, "own executor")]))
        forget(engine)
        [again] = run(engine, [tokens(130, "own executor")])
        assert scheduler_of(engine).coda.tiers is None
    assert (token_ids([again]), again.num_cached_tokens) == (expected, 0)
    assert any(line.startswith("Part `dram` is off") for line in coda_log())
