"""`coda switch`: shows or changes the preset of a worker while it serves."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from coda.cli import load, remote
from coda.errors import UserError
from coda.settings import PRESETS

if TYPE_CHECKING:
    from coda.wire import Status, Switch

OBSERVE = "observe"
TIMEOUT_S = 120
"""A worker answers only between two engine steps, and a step on a CPU can be long."""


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
    if status.chat_template and status.chat_template.keeps_prefix is False:
        print(f"Chat template: {status.chat_template.detail}")
    for note in status.notes:
        print(note)


def _ask(url: str, change: "Switch | None") -> "Status":
    import msgspec

    from coda import wire

    body = None if change is None else msgspec.json.encode(change)
    route = f"{'POST' if body else 'GET'} {wire.POLICY_PATH}"
    status, answer = remote.call(url.rstrip("/"), route, remote.admin_key(), body, TIMEOUT_S)
    if status == 404:
        raise UserError(f"{url} has no switch: it is stock vLLM, an earlier Coda, or a gateway.")
    try:
        if status == 200:
            return msgspec.json.decode(answer, type=wire.Status)
        raise UserError(f"{url} refuses: {msgspec.json.decode(answer)['error']['message']}")
    except (msgspec.DecodeError, ValueError, TypeError, KeyError):
        raise UserError(f"{url} does not answer as a Coda worker does (HTTP {status}).") from None
