"""`coda switch`."""

import os
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from coda.cli import load
from coda.errors import UserError
from coda.settings import PRESETS

if TYPE_CHECKING:
    from coda.wire import Status, Switch

OBSERVE = "observe"
TIMEOUT_S = 120
"""A worker answers between two steps."""
MAX_ANSWER_BYTES = 1 << 20


def switch(
    url: Annotated[str, Argument(help="A worker's own address, not the gateway's.")],
    to: Annotated[
        str | None,
        Argument(help=f"{OBSERVE}, or a preset: {', '.join(PRESETS)}. Default: change nothing."),
    ] = None,
    as_json: load.Json = False,
) -> None:
    """Change a serving worker's preset, or show it. Needs the worker's CODA_ADMIN_KEY."""
    import msgspec

    from coda.wire import Switch

    change = None
    if to is not None:
        change = Switch(observe=True) if to == OBSERVE else Switch(preset=to, observe=False)
    status = _ask(url, change)
    if as_json:
        return print(msgspec.json.encode(status).decode())
    print(f"Coda {status.coda_version}, preset {status.preset}, {status.mode}")
    for name, value in status.mechanisms.items():
        print(f"  {name:<10} {value}")
    if status.observed:
        print("While observing:")
    for name, count in status.observed.items():
        print(f"  {name:<26} {count:>14,}")
    if status.failed:
        print(f"Failed, and off until a restart: {', '.join(status.failed)}. See the worker's log.")
    for note in status.notes:
        print(note)


def _ask(url: str, change: "Switch | None") -> "Status":
    import urllib.error
    import urllib.request
    from http.client import HTTPException

    import msgspec

    from coda import wire

    if not (key := os.environ.get(wire.ADMIN_KEY_VARIABLE)):
        raise UserError(f"Set {wire.ADMIN_KEY_VARIABLE} to the key that the worker started with.")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{wire.ADMIN_KEY_VARIABLE} must be printable ASCII on one line.")
    if not url.startswith(("http://", "https://")):
        raise UserError(f"{url!r} is not a worker's address. Write it like http://10.0.0.5:8000.")
    try:
        body = None if change is None else msgspec.json.encode(change)
        request = urllib.request.Request(url.rstrip("/") + wire.POLICY_PATH, body)
        request.add_header("Content-Type", "application/json")
        request.add_unredirected_header("Authorization", f"Bearer {key}")
        with urllib.request.urlopen(request, timeout=TIMEOUT_S) as response:
            return msgspec.json.decode(response.read(MAX_ANSWER_BYTES), type=wire.Status)
    except urllib.error.HTTPError as refusal:
        if refusal.code == 404:
            raise UserError(
                f"{url} has no switch: it is stock vLLM, an earlier Coda, or a gateway."
            ) from None
        try:
            reason = msgspec.json.decode(refusal.read(MAX_ANSWER_BYTES))["error"]["message"]
        except (msgspec.DecodeError, TypeError, KeyError):
            reason = f"HTTP {refusal.code}"
        raise UserError(f"{url} refuses: {reason}") from None
    except msgspec.DecodeError:
        raise UserError(f"{url} does not answer as a Coda worker does.") from None
    except (OSError, ValueError, HTTPException) as error:
        raise UserError(f"Cannot reach {url}: {getattr(error, 'reason', error)}") from None
