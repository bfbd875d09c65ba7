import json
from dataclasses import replace

import msgspec
import pytest

from coda.errors import UserError
from testkit.command import coda
from tests.bench.test_compare import DROPPED, LOAD, RELEASED, at_rate, served
from tests.bench.test_report import read_page


def store(path, *results, encoding="utf-8"):
    lines = (msgspec.json.encode(result).decode() + "\r\n" for result in results)
    path.write_text("".join(lines), encoding)
    return path


def test_a_comparison_opens_with_the_winner_its_noise_and_both_longest_waits(tmp_path):
    loads = [replace(LOAD, seed=seed, max_context=200_000) for seed in (0, 1)]
    slow, fast = ([served(at_rate(n), load) for load in loads] for n in (20, 40))
    files = (
        store(tmp_path / "slow.json", *slow),
        store(tmp_path / "fast.json", *fast[::-1], encoding="utf-16"),
    )
    printed = coda("compare", *files, "--report", tmp_path / "page.html")
    opening, against, noise, _ = printed.splitlines()[:4]
    assert opening.startswith("fast finishes tasks soonest")
    assert against.startswith("Against slow, fast finishes tasks 1.9")
    assert f"{max(r.longest_wait_s for r in slow):.0f} s under slow" in against
    assert "each of the 2 runs" in noise and "too short" not in printed
    one = slow[0]
    assert one.token_share_left_out > one.rounds_left_out / one.rounds_in_trace > 0
    assert f"of the trace's {one.rounds_in_trace:,} rounds" in printed
    assert f"They hold {one.token_share_left_out:.1%} of its tokens" in printed
    assert against in read_page(tmp_path / "page.html").text


def test_a_tie_a_short_run_and_failures_are_said_in_words(tmp_path):
    def compared(load, other):
        files = (
            store(tmp_path / "a", served(at_rate(20), load)),
            store(tmp_path / "b", served(other, load)),
        )
        return " ".join(json.loads(coda("compare", *files, "--json"))["verdict"])

    assert compared(LOAD, at_rate(20)).startswith("There is no clear winner")
    assert "too short to judge" in compared(replace(LOAD, duration_s=30), at_rate(40))
    assert "noise is unknown" in compared(replace(LOAD, agents=2), at_rate(40))
    dropping = compared(LOAD, lambda agent, step: step.output_tokens / 20 if agent else DROPPED)
    assert "under b. Each counts as waiting" in dropping
    assert "For the background agents" in compared(replace(LOAD, background_agents=4), at_rate(40))


def test_a_released_result_is_compared_as_far_as_it_goes(tmp_path):
    printed = coda(
        "compare",
        RELEASED,
        store(tmp_path / "new", served(at_rate(20))),
        "--report",
        tmp_path / "r.html",
    )
    assert printed.startswith("Task times cannot be compared")
    assert "result. Measured for 2 s" in printed and "new. Simulated for 1500 s" in printed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-50], "damaged"),
        (lambda _: "", "is empty"),
        (lambda _: '{"sessions": 3}', "not a result"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "needs a newer Coda"),
        (lambda text: json.dumps(json.loads(text) | {"window_s": 0}), "must be above 0"),
    ],
)
def test_a_file_that_is_no_result_is_named(change, message, tmp_path):
    (tmp_path / "bad").write_text(change(RELEASED.read_text()))
    with pytest.raises(UserError, match=f"bad.*{message}"):
        coda("compare", RELEASED, tmp_path / "bad")


def test_one_result_is_no_comparison():
    with pytest.raises(UserError, match="needs two sides"):
        coda("compare", RELEASED)
