"""What the real engine sent under each fault, for mock workers to replay.

`record_faults.py` writes the recording. This module imports little, because many mocks load it.
"""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

RECORDING = Path(__file__).with_name("engine_faults.json")


class Reaction(NamedTuple):
    status: int | None
    """None if no HTTP status arrived."""
    ending: str
    """`complete`, `cut`, `silent` (the connection stays open) or `refused`."""
    is_stream: bool
    data: bytes
    """The body of an unstreamed answer, or the events that follow what a stream had sent."""


@cache
def recording() -> dict:
    return json.loads(RECORDING.read_text())


def reaction(fault: str, phase: str, is_stream: bool, path: str) -> Reaction | None:
    """For a request that was `running` or `queued` at the fault, or is `new`.

    None if the fault leaves such a request alone.
    """
    name = (
        f"{phase} stream {path}"
        if is_stream
        else f"{phase.replace('running', 'queued')} whole {path}"
    )
    if (seen := recording()[fault].get(name)) is None:
        return None
    data = seen.get("body") or "".join(seen.get("last", ()))
    return Reaction(seen["status"], seen["ending"], "last" in seen, data.encode())


def route_ending(fault: str, path: str) -> str:
    """How a request for `/health` or for a snapshot ends."""
    return recording()[fault][path]["ending"]
