import json

import pytest

from benchmarks.gateway import soak
from benchmarks.gateway.soak_checks import MAX_GROWTH_MB, judge, memory_mb
from tests.gateway.answers import DONE, chat_chunk

ERROR = b'data: {"error": {"message": "The worker closed the connection."}}\n\n'
HIT_PORT = 1


def tokens(*indices, nonce=7, port=2, attempt="a"):
    return b"".join(chat_chunk({"content": f"{nonce}/{port}/{attempt}/{i} "}) for i in indices)


@pytest.mark.parametrize(
    ("status", "body", "outcome"),
    [
        (200, tokens(0, 1) + DONE, "answered"),
        (200, tokens(0, port=HIT_PORT) + ERROR + DONE, "broken"),
        (502, b'{"error": {}}', "refused"),
        (500, b'{"error": {}}', "got HTTP 500"),
        (200, tokens(0) + ERROR + DONE, "broken on a sound worker"),
        (200, tokens(0) + tokens(1, attempt="b") + DONE, "answered twice"),
        (200, tokens(0, 1) + DONE + DONE, "answered twice"),
        (200, tokens(0, 1, nonce=8) + DONE, "got another request's answer"),
        (200, tokens(1, 0) + DONE, "got tokens out of order"),
        (200, tokens(0) + DONE, "lost tokens"),
        (200, tokens(0, 1), "ended without a word"),
    ],
)
def test_soak_tells_sound_answers_from_faulty_ones(status, body, outcome):
    assert judge(status, body, 7, 2, lambda port: port == HIT_PORT) == outcome


def test_soak_sees_a_steady_leak_but_not_a_spike():
    early, late = memory_mb([80 + i / 100 for i in range(900)])
    assert late - early > MAX_GROWTH_MB
    assert memory_mb([80] * 899 + [200]) == (80, 80)


@pytest.mark.slow
def test_short_soak_passes(capsys):
    """In its first seconds the heap is still growing to fit the requests that are open at once."""
    load = ["--minutes=0.2", "--workers=8", "--sessions=100", "--gap=1"]
    status = soak.main([*load, "--max-growth=16"])
    output = capsys.readouterr().out
    assert status == 0, output
    figures = json.loads(output.splitlines()[0])
    assert all(figures[name] for name in ("answered", "hung up", *soak.FAULTS))
