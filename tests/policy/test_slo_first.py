"""SLO-first admission, its deadlines, its pauses and prefetch, with no scheduler."""

from math import inf
from types import SimpleNamespace

import pytest

from coda.policy.admission import Prefix
from coda.policy.paces import Paces
from coda.policy.pausing import Decoder, choose_pause, first_without_room
from coda.policy.prefetch import PrefetchPass
from coda.policy.reclaim import Session
from coda.policy.slo_first import MAX_PATIENCE_MS, Contender, Room, SloFirst
from coda.policy.steps import TokensPerStep
from coda.settings import Slo, SloFirstOptions

NO_HOLD = Room(0, 0)


def policy(**options):
    return SloFirst(20_000, SloFirstOptions(**options))


def waiting(name, blocks=10, wait_ms=0, is_heavy=False):
    slack_ms = 1_000 - wait_ms
    return Contender(name, wait_ms, blocks * 16, blocks, 1_000, slack_ms, slack_ms < 0, is_heavy)


def chosen(queue, blocks, held=NO_HOLD):
    choice = policy().choose(queue, Room(blocks), held, running_tokens=0)
    return choice and choice.request_id


def test_the_overdue_go_first_then_the_nearest_deadline_then_the_smallest_late():
    queue = [
        waiting("overdue", wait_ms=20_000),
        waiting("near", wait_ms=900),
        waiting("new"),
        waiting("small", 5, wait_ms=2_000),
        waiting("large", 9, wait_ms=9_000),
    ]
    assert [chosen(queue[i:][::-1], 10) for i in range(5)] == [c.request_id for c in queue]


def test_nobody_passes_an_overdue_request_that_does_not_fit():
    assert chosen([waiting("overdue", 50, wait_ms=20_000), waiting("new", 1)], 49) is None


def test_a_heavy_user_yields_until_the_bound_on_waiting():
    for wait_ms, first in ((MAX_PATIENCE_MS - 1, "light"), (MAX_PATIENCE_MS, "heavy")):
        assert chosen([waiting("heavy", 1, wait_ms, is_heavy=True), waiting("light")], 10) == first


def test_a_hold_keeps_out_only_late_requests():
    assert chosen([waiting("late", wait_ms=2_000)], 15, held=Room(6, 0)) is None
    assert chosen([waiting("late", wait_ms=2_000)], 16, held=Room(6, 0)) == "late"
    assert chosen([waiting("new")], 15, held=Room(6, 0)) == "new"


def test_room_is_held_for_sessions_early_in_a_tool_call():
    idle = [
        Session(9_900, [b""] * 1, tools=()),  # It waits for a person.
        Session(9_500, [b""] * 2, tools=None),
        Session(9_000, [b""] * 4, tools=("Bash",)),
        Session(8_000, [b""] * 8, tools=("Bash",)),
    ]

    def size(hashes):
        return Room(len(hashes), 16 * len(hashes))

    assert policy().held(idle, size, 10_000) == (Room(6, 96), 11_000)
    assert policy(hold_ms=0).held(idle, size, 10_000) == (NO_HOLD, inf)


@pytest.mark.parametrize(
    ("first_token_ms", "slack_ms", "is_late"), [(1_500, 500, False), (4_000, 2_000, True)]
)
def test_later_tokens_are_due_from_the_first_or_from_its_deadline(
    first_token_ms, slack_ms, is_late
):
    paces = Paces(Slo(1, 62.5, 100))
    sizes = {"num_prompt_tokens": 16_000, "num_tokens": 16_000, "num_output_tokens": 0}
    request = SimpleNamespace(request_id="r", arrival_time=1.0, **sizes)
    assert paces.due_ms(request) == 3_000
    assert not paces.contender(request, 1, False, lambda _: 1_000, 2_000).is_late
    assert paces.contender(request, 1, False, lambda _: 1_001, 2_000).is_late

    paces.on_admitted(request)
    request.num_output_tokens = 40
    paces.note_first_tokens(first_token_ms)
    assert paces.decoder(request, False, 5_000) == Decoder("r", 40, 2_000, slack_ms, is_late, False)
    paces.on_preempted(request, 5_000)
    assert paces.contender(request, 1, False, lambda _: 0, 5_300).wait_ms == 300


def test_pauses_fall_on_the_late_then_on_those_ahead_then_on_a_heavy_user():
    decoders = [
        Decoder("late", 1, 1_000, -5_000, True, False),
        Decoder("long and ahead", 900, 1_000, 3_001, False, False),
        Decoder("ahead", 100, 1_000, 9_000, False, False),
        Decoder("heavy", 999, 1_000, 0, False, True),
        Decoder("no time to spare", 999, 1_000, 3_000, False, False),
        Decoder("too far behind", 999, 1_000, -MAX_PATIENCE_MS, True, True),
    ]
    order = [choose_pause(decoders[i:][::-1], lambda _: True, lambda _: 0) for i in range(5)]
    assert order == ["late", "long and ahead", "ahead", "heavy", None]


def test_a_pause_must_make_the_room_and_be_cheap_to_undo():
    decoders = [Decoder(name, 1, 1_000, 9_000, False, False) for name in ("small", "dear", "good")]
    resume_ms = {"small": 0, "dear": 501, "good": 500}
    assert choose_pause(decoders, lambda name: name != "small", resume_ms.get) == "good"


def test_urgent_requests_need_room_for_those_before_them_too():
    urgent = [waiting("first"), waiting("second")]
    assert first_without_room(policy(), urgent, Room(20)) is None
    wanted = first_without_room(policy(), urgent, Room(19))
    assert (wanted.request_id, wanted.num_blocks) == ("second", 20)


def test_prefetch_reads_only_from_below_dram_and_fills_half_of_it_at_most():
    each = PrefetchPass(dram_bytes=200, num_bytes=lambda num_tokens: 2 * num_tokens)
    prefixes = [Prefix(gpu=99), Prefix(dram=20), Prefix(peer=10), Prefix(disk=20), Prefix(disk=1)]
    assert [each.should_fetch(p) for p in prefixes] == [False, False, True, True, False]


def test_tokens_per_step_follow_the_drafts_that_are_accepted():
    tokens = TokensPerStep(num_drafts=3)
    tokens.observe(gained=[4, 2], verified=[3, 2])
    assert (tokens.scheduled, tokens.mean, tokens.mean_drafts) == (4, 3, 2.5)
    for _ in range(600):
        tokens.observe([1], [3])
    assert tokens.mean == pytest.approx(1, abs=0.01)
