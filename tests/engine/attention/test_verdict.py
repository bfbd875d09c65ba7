"""Storing the verdict on the GPU kernel, and the processes and locks around its check."""

import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from coda.engine.attention import verdict
from coda.engine.attention.verdict import Outcome, Verdict, obtain, run_check, without_checks

FACTS = {"card": "H100", "driver": "580"}
PASSED = Verdict(Outcome.PASSED, "was faster", {"4 requests": 0.8})


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("CODA_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(verdict, "_POLL_S", 0.01)
    return tmp_path / "home"


def never(log):
    raise AssertionError("It was checked again.")


@pytest.mark.parametrize("outcome", Outcome)
def test_every_verdict_but_an_unfinished_one_is_kept(outcome):
    found = Verdict(outcome, "did so")
    assert obtain(FACTS, "card", lambda _: found) == found
    again = obtain(FACTS, "card", lambda _: PASSED)
    assert again == (PASSED if outcome == Outcome.UNFINISHED else found)
    assert obtain(FACTS | {"driver": "590"}, "card", lambda _: PASSED) == PASSED


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[:40],
        lambda data: b"\xff" + data,
        lambda data: b'{"a":' + b"[" * 100_000,
        lambda data: data.replace(b'"version": 1', b'"version": 2'),
        lambda data: data.replace(b"H100", b"A100"),
    ],
)
def test_a_file_that_is_damaged_or_not_for_these_facts_is_replaced(spoil):
    obtain(FACTS, "card", lambda _: PASSED)
    path, failed = verdict.path_for(FACTS), Verdict(Outcome.FAILED, "hung")
    path.write_bytes(spoil(path.read_bytes()))
    assert obtain(FACTS, "card", lambda _: failed) == obtain(FACTS, "card", never) == failed


def test_a_file_that_an_editor_saved_is_read():
    obtain(FACTS, "card", lambda _: PASSED)
    path = verdict.path_for(FACTS)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert obtain(FACTS, "card", never) == PASSED


def test_a_home_that_cannot_be_written_turns_the_kernel_off_and_stops_no_start(home):
    home.write_text("a file")
    with without_checks(verdict.HOST):
        found = obtain(FACTS, "card", never)
    assert found.outcome == Outcome.UNFINISHED and str(home) in found.detail


def test_workers_that_start_at_once_check_each_thing_once_and_never_together():
    barrier, running, checked = threading.Barrier(8), threading.Lock(), []

    def start(index):
        def check(log):
            assert running.acquire(blocking=False)
            checked.append(index % 2)
            threading.Event().wait(0.05)
            running.release()
            return PASSED

        barrier.wait()
        return obtain({"model": str(index % 2)}, f"card{index % 3}", check)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(start, range(8))) == [PASSED] * 8
    assert sorted(checked) == [0, 1]


@pytest.mark.parametrize(
    ("held", "is_checked"), [(verdict.HOST, False), ("card", False), ("another card", True)]
)
def test_no_check_runs_while_a_worker_measures_the_same_memory(monkeypatch, held, is_checked):
    monkeypatch.setattr(verdict, "MAX_WAIT_S", 0.05)
    with without_checks(held), without_checks(held):
        assert (obtain(FACTS, "card", lambda _: PASSED) == PASSED) == is_checked
    assert obtain(FACTS, "card", lambda _: PASSED) == PASSED


def test_a_worker_measures_its_memory_only_after_a_running_check():
    events = []

    def measure():
        with without_checks("card"):
            events.append("measured")

    def check(log):
        worker.start()
        worker.join(0.1)
        events.append("checked")
        return PASSED

    worker = threading.Thread(target=measure)
    obtain(FACTS, "card", check)
    worker.join()
    assert events == ["checked", "measured"]


def reporting(outcome, detail):
    return f"""open(sys.argv[1], 'w').write('{{"outcome": "{outcome}", "detail": "{detail}"}}');"""


IN_OUR_KERNEL = reporting("failed", "crashed")


@pytest.mark.parametrize(
    ("script", "outcome", "detail"),
    [
        ("assert input() == 'request';" + reporting("passed", "won"), "passed", "won"),
        ("import nothing_there", "unfinished", "could not start"),
        (IN_OUR_KERNEL + "1 / 0", "failed", "crashed"),
        (IN_OUR_KERNEL + "os.kill(os.getpid(), signal.SIGUSR1)", "failed", "crashed"),
        (IN_OUR_KERNEL + "signal.setitimer(0, 0.01); signal.pause()", "failed", "hung"),
        (IN_OUR_KERNEL + "os.kill(os.getpid(), 9)", "unfinished", "was ended by SIGKILL"),
    ],
)
def test_the_kernel_is_blamed_only_for_its_own_failures(tmp_path, script, outcome, detail):
    command = [sys.executable, "-S", "-c", f"import os, signal, sys; {script}"]
    assert run_check(command, b"request", tmp_path / "check.log") == Verdict(outcome, detail)
    assert [path.name for path in tmp_path.iterdir()] == ["check.log"]


def test_a_check_that_overruns_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(verdict, "LIMIT_S", 0.5)
    log = tmp_path / "check.log"
    found = run_check(["sh", "-c", "echo $$; exec sleep 600"], b"", log)
    assert found == Verdict(Outcome.UNFINISHED, "took more than 0.5 s")
    with pytest.raises(ProcessLookupError):
        os.kill(int(log.read_text()), 0)


@pytest.mark.parametrize(
    ("times", "outcome"),
    [([0.2, 1.05], "passed"), ([0.2, 1.2], "slower"), ([0.99, 1.05], "slower")],
)
def test_the_kernel_must_be_faster_on_the_whole_and_not_far_slower_anywhere(times, outcome):
    from coda.engine.attention.trial import judge

    assert judge(dict(zip("ab", times, strict=True))).outcome == outcome


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu-check` runs it on the card")
def test_the_real_check_runs_in_a_process_of_its_own(tiny_model, tmp_path, monkeypatch):
    from vllm import EngineArgs

    from coda.engine.attention import trial

    config = EngineArgs(tiny_model, max_model_len=40, max_num_seqs=2).create_engine_config()
    shape = trial.Shape("TRITON_ATTN", 2, 1, 32, torch.float16, "auto")
    request = trial.Request(pickle.dumps(config), torch.device("cpu"), [shape], 16, "LBHNC")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(verdict, "LIMIT_S", 200)
    found = run_check(trial.COMMAND, pickle.dumps(request), log := tmp_path / "check.log")
    assert found.outcome in (Outcome.PASSED, Outcome.SLOWER), (found, log.read_text())
