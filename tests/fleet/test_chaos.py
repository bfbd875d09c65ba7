"""A short chaos run on real engines, and proof that each of its verdicts can fail."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.chaos.clients import CHAT, MESSAGES, RESPONSES, Exchange, Manner
from benchmarks.chaos.faults import Fault, Outage, Squeeze
from benchmarks.chaos.reference import Reference
from benchmarks.chaos.run import NAMESPACES
from benchmarks.chaos.verdicts import Observations, judge, judge_timing

PROMPT = list(range(10, 50))
OUTAGE = Outage(Fault.KILL_CORE, at_s=5, replaced_s=3, back_s=50, survivors=[])


@pytest.mark.live
@pytest.mark.slow
def test_no_request_is_lost_while_engines_freeze_and_die_and_the_disk_fills(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*NAMESPACES, "true"]).returncode:
        pytest.skip("this system allows no user namespaces")
    command = [sys.executable, "-m", "benchmarks.chaos.run", "--no-timing", f"--folder={tmp_path}"]
    command += ["--faults", "freeze-core", "kill-front"]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 kills, 1 freezes" in done.stdout


@pytest.fixture(scope="module")
def reference(tiny_model):
    return Reference(Path(tiny_model))


@pytest.fixture
def good(reference):
    """A run with nothing wrong in it."""
    answer = []
    for _ in range(4):
        answer.append(int(reference.logits(PROMPT + answer, 1).argmax()))
    text = " ".join(f"w{token}" for token in answer)
    exchanges = [
        Exchange(path, is_streamed, PROMPT, 4, text=text, num_starts=1, num_ends=1)
        for path in (CHAT, MESSAGES, RESPONSES)
        for is_streamed in (True, False)
    ]
    exchanges += [
        replace(exchanges[0], manner=Manner.STALLS_READING),
        replace(exchanges[0], num_ends=0, text="", cut_by="client"),
        replace(exchanges[0], num_ends=0, text=text.split()[0], errors=[{"type": "api_error"}]),
    ]
    return Observations(40, exchanges, [OUTAGE], [Squeeze(True, True)], 1, has_read_disk=True)


def failed(seen, reference):
    verdicts = judge(seen, reference) | judge_timing(seen, 120)
    return "\n".join(name for name, objections in verdicts.items() if objections)


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({"text": "", "num_ends": 0, "errors": [{"code": 503}]}, "had no output yet"),
        ({"num_ends": 0, "errors": [{"code": "invalid_prompt"}]}, "retryable error"),
        ({"num_ends": 0}, "retryable error"),
        ({"cut_by": "timeout"}, "none hangs"),
        ({"num_starts": 2}, "answered twice"),
        ({"max_tokens": 2}, "answered twice"),
        ({"prompt": [9, *PROMPT[2:], 7]}, "greedy answers"),
        ({"max_tokens": 5}, "greedy answers"),
    ],
)
def test_one_bad_request_fails_the_run(change, verdict, good, reference):
    assert not failed(good, reference)
    good.exchanges.append(replace(good.exchanges[0], **change))
    assert verdict in failed(good, reference)


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({"outages": [replace(OUTAGE, back_s=None)]}, "each worker comes back"),
        ({"outages": [replace(OUTAGE, back_s=56)]}, "start time plus 15 s"),
        ({"outages": [replace(OUTAGE, fault=Fault.FREEZE_CORE)]}, "at least 1 kills"),
        ({"outages": [replace(OUTAGE, survivors=["core"])]}, "no process or shared memory"),
        ({"leftovers": ["/dev/shm/file"]}, "no process or shared memory"),
        ({"num_open_at_end": 1}, "none hangs"),
        ({"squeezes": [Squeeze(True, False)]}, "stores again"),
        ({"squeezes": [Squeeze(False, True)]}, "what it is meant to"),
        ({"num_moved": 0}, "what it is meant to"),
    ],
)
def test_a_bad_recovery_fails_the_run(change, verdict, good, reference):
    assert verdict in failed(replace(good, **change), reference)
