"""The flags that `coda flags` prints, given to vLLM's own parser and engine."""

import json
import os
import shlex
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from coda import plugin
from coda.cli.main import app
from coda.engine.compat import versions
from coda.engine.start import additions, drafters, launch
from coda.errors import UserError
from coda.fleet import shared_memory
from coda.settings import PRESETS, Attention

SMALL = "--block-size=32", "--max-model-len=512", "--kv-cache-memory-bytes=1000000"


def printed(*words):
    return CliRunner().invoke(app, ["flags", *words], catch_exceptions=False).stdout


def parsed(model, *flags):
    return launch._parse(model, flags, model)


@contextmanager
def engine_of(model, *flags):
    from vllm.distributed import cleanup_dist_env_and_memory

    from coda.engine.profiler import in_process_engine

    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setattr(os, "environ", os.environ.copy())
        stack.enter_context(patch.object(drafters, "add_to"))  # As in a plain `vllm serve`.
        stack.callback(cleanup_dist_env_and_memory)
        engine = in_process_engine(parsed(model, *flags))
        stack.callback(engine.engine_core.shutdown)
        yield engine


@pytest.mark.live
def test_the_flags_add_coda_and_on_an_untested_vllm_leave_it_stock(
    tiny_model, tmp_path, monkeypatch, coda_log
):
    from tests.engine.live import forget, run, scheduler_of, token_ids, tokens

    tiers = "--dram=4MiB", f"--disk={tmp_path}", "--disk-size=8MiB", "--disk-writes-per-day=1GB"
    flags, prompt = [*SMALL, *shlex.split(printed(*tiers))], tokens(200, "flags")
    killed = shared_memory.FOLDER / f"{shared_memory.PREFIX}coda-{tmp_path.name}-{os.getpid()}"
    for suffix in (".mmap", ".lock"):
        killed.with_suffix(suffix).touch()
    with engine_of(tiny_model, *flags) as engine:
        scheduler = scheduler_of(engine)
        assert (scheduler.coda.policy, scheduler.coda.tiers.disk.max_bytes_per_day) == (
            PRESETS["coda"],
            1e9,
        )
        assert not killed.with_suffix(".mmap").exists()
        shared_memory.sweep()
        assert scheduler.coda.tiers.dram.slots.path.exists()
        expected = token_ids(run(engine, [prompt]))
        forget(engine)
        [restored] = run(engine, [prompt])
        assert (token_ids([restored]), restored.num_cached_tokens) == (expected, 192)

    monkeypatch.setattr(versions, "vllm", lambda: "0.99.0")
    with engine_of(tiny_model, *flags) as engine:
        scheduler = scheduler_of(engine)
        assert type(scheduler).__module__.startswith("vllm.") and scheduler.connector is None
        assert token_ids(run(engine, [prompt])) == expected
    assert coda_log()[-1].endswith("has not vouched: serving as stock vLLM.")
    assert plugin.Front.__name__ == "Bare" and plugin.Tiers.__module__.startswith("vllm.")


def test_on_an_untested_vllm_coda_worker_becomes_vllm_serve(monkeypatch, coda_log):
    def execv(program, words):
        raise SystemExit(json.dumps(words))

    monkeypatch.setattr(versions, "vllm", lambda: "0.99.0")
    monkeypatch.setattr(os, "execv", execv)
    monkeypatch.setenv("CODA_WORKER_KEY", "key")
    words = ["worker", "Qwen/Qwen3-Coder", "--dram=8GiB", "--observe", "--new-flag", "7"]
    assert json.loads(CliRunner().invoke(app, words).exception.code) == [
        *(*launch.STOCK, "Qwen/Qwen3-Coder", "--new-flag", "7", "--host=127.0.0.1"),
        "--middleware=coda.plugin.Front",
        *("--enable-auto-tool-choice", "--tool-call-parser=qwen3_coder"),
    ]
    assert "is tested with vLLM" in coda_log()[0]


@pytest.mark.parametrize("own", ['--additional-config={"a": 1}', "--additional_config.a=1"])
def test_the_flags_keep_the_users_own(own):
    mine = [own, "--middleware", "my.M", "--worker-cls=my.Worker"]
    words = json.loads(printed(*mine, "--json", "--observe", "--tau-ms=0.5", "--policy=paper"))
    args = parsed("model", *mine, *words)
    assert (args.middleware, args.worker_cls) == (["my.M", additions.FRONT], "my.Worker")
    assert args.additional_config["a"] == 1
    settings = additions.read_settings(args.additional_config["coda"])
    assert (settings.preset, settings.observe, settings.policy.queueing.tau_ms) == (
        "paper",
        True,
        0.5,
    )
    assert settings.policy.attention is Attention.WHOLE


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--scheduler-cls", "my.S"], "name one already"),
        (["--dram=1GiB", "--kv-transfer-config.kv_connector=X"], "your own --kv-transfer-config"),
        (["-dp", "4"], "would not stay on its data-parallel rank"),
        (["--additional-config=[1]"], "must be a JSON object"),
        (["--config", "absent.yaml"], "Cannot read --config absent.yaml"),
        (["--dram=1GiB", "--disk-writes-per-day=1TB"], "needs --disk"),
    ],
)
def test_no_flags_are_printed_that_cannot_work(words, message):
    with pytest.raises(UserError, match=message):
        printed(*words)


def test_settings_that_an_earlier_or_a_later_coda_printed_are_read():
    read = additions.read_settings
    assert read({"version": 1, "preset": "paper"}).policy == PRESETS["paper"]
    assert read({"preset": "vllm", "new": 1, "policy": {"newer": 2}}).policy == PRESETS["vllm"]
    for unreadable in ({"version": 2}, {"policy": {"admission": "psychic"}}, {"policy": 3}, "coda"):
        with pytest.raises(UserError, match="Run `coda flags` again"):
            read(unreadable)


@pytest.mark.parametrize(
    ("scheduler", "rank", "message"),
    [(additions.SCHEDULER, 1, "data-parallel rank"), ("my.S", 0, "need Coda's scheduler")],
)
def test_flags_that_coda_flags_was_not_shown_are_refused_at_start_up(scheduler, rank, message):
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(
            data_parallel_size=1, data_parallel_index=rank, data_parallel_external_lb=False
        ),
        scheduler_config=SimpleNamespace(scheduler_cls=scheduler),
        kv_transfer_config=launch.transfer_config(launch.TierSizes(None, 1 << 20)),
    )
    with pytest.raises(UserError, match=message):
        plugin.Worker(config)
