import json
from itertools import pairwise

import pytest

from coda.traces.model import Round
from coda.traces.read import read_trace
from coda.traces.team import describe_team
from testkit.command import coda
from tests.traces.samples import claude_reply, claude_user, jsonl
from tests.traces.test_logs import CODEX_LOG


def session(developer, *sent_s, response_s=10):
    gaps_ms = [(b - a - response_s) * 1e3 for a, b in pairwise(sent_s)]
    return [
        Round(1, 1, (), gap_ms, sent_at_ms=at_s * 1e3, developer=developer)
        for at_s, gap_ms in zip(sent_s, [*gaps_ms, None], strict=True)
    ]


def test_an_agent_is_at_work_until_its_gap_grows_long():
    at_lunch, working, helper = session(0, 0, 3000), session(1, 1000, 1200), session(1, 1100, 1150)
    team = describe_team([at_lunch, working, helper, [Round(1, 1)]])
    assert (team.developers, team.peak_agents, team.untimed_sessions) == (2, 2, 1)
    assert team.busiest_hour_agents == pytest.approx((311 + 201 + 51) / 3600)
    whole_gaps = describe_team([at_lunch, working, helper], max_gap_s=None)
    assert whole_gaps.peak_agents == 3
    assert (whole_gaps.developers_served(10), whole_gaps.agents_needed(5)) == (6, 8)


def test_a_trace_without_times_or_developers_has_no_team():
    assert describe_team([[Round(1, 1, developer=0)]]) is None
    assert describe_team([session(None, 0, 100)]) is None


def write_logs(folder, *names):
    for number, name in enumerate(names):
        rows = [claude_user(0), claude_reply(1, name, 100), claude_user(50 + number)]
        rows.append(claude_reply(60, f"{name}2", 200))
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(jsonl(CODEX_LOG if "rollout" in name else rows))


def test_a_developer_is_a_folder_less_those_that_the_agents_make(tmp_path):
    write_logs(
        tmp_path,
        "ann/.claude/projects/-src-app/1.jsonl",
        "ann/.claude/projects/-src-lib/2f8b1c4d-6a73-4e9b-91c0-5d7f3a8e2b46/subagents/a.jsonl",
        "ann/.codex/sessions/2026/06/01/rollout.jsonl",
        "bob/projects/C--src-app/1.jsonl",
        "bob/projects/lib/1.jsonl",
        "cy/1.jsonl",
        "cy/2.jsonl",
    )
    sessions = read_trace([tmp_path]).sessions
    assert [session[0].developer for session in sessions] == [0, 0, 1, 1, 2, 2, 0]


def test_converted_traces_keep_the_team_without_its_names_unless_told_not_to(tmp_path):
    write_logs(tmp_path, "logs/ann/1.jsonl", "logs/ann/2.jsonl", "logs/bob/1.jsonl")

    def team(*names):
        paths = (tmp_path / name for name in names)
        return json.loads(coda("trace", "stats", *paths, "--json"))["team"]

    for name in ("ann", "bob"):
        coda("trace", "convert", tmp_path / "logs" / name, "-o", tmp_path / name)
        assert name not in (tmp_path / name).read_text()
    assert team("ann", "bob") == team("logs")
    assert (team("logs")["developers"], team("logs")["peak_agents"]) == (2, 3)
    assert "2 developers" in coda("trace", "stats", tmp_path / "logs")
    coda("trace", "convert", tmp_path / "logs", "--no-team", "-o", tmp_path / "bare")
    assert team("bare") is None and "17672" not in (tmp_path / "bare").read_text()
