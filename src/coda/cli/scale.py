"""`coda scale`: shows or changes the number of workers on Ray."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from coda.cli import remote
from coda.errors import UserError
from coda.fleet import FLEET_PATH, MAX_WORKERS
from coda.settings import format_size
from coda.wire import ADMIN_KEY_VARIABLE


def scale(
    number: Annotated[
        int | None,
        Argument(min=1, max=MAX_WORKERS, help="Workers wanted. Without it, nothing changes."),
    ] = None,
    url: Annotated[str, Option(help="The server's address.")] = "http://127.0.0.1:8000",
) -> None:
    """Show the workers of a running `coda serve --ray`, or change their number."""
    fleet = _ask(url.rstrip("/").removesuffix("/v1"), number)
    print(f"Workers wanted: {fleet['num_workers']}")
    for worker in fleet["workers"]:
        dram = worker["dram_bytes"] and f"{format_size(worker['dram_bytes'])} of DRAM"
        place = "  ".join(filter(None, (worker["host"], worker["url"], dram)))
        print(f"{worker['name']:<11}{worker['state']:<10}{place}".rstrip())


def _ask(url: str, number: int | None) -> dict[str, Any]:
    body = None if number is None else json.dumps({"num_workers": number}).encode()
    route = f"{'PUT' if body else 'GET'} {FLEET_PATH}"
    status, answer = remote.call(url, route, remote.admin_key(), body)
    if status != 200:
        advice = {
            401: f"{ADMIN_KEY_VARIABLE} must be the key that it was started with.",
            403: f"It must be started with {ADMIN_KEY_VARIABLE}, and this must be that key.",
            404: "Only `coda serve --ray` can change its number of workers.",
        }.get(status, "Try again shortly.")
        raise UserError(f"{url} answered HTTP {status}. {advice}")
    try:
        fleet = json.loads(answer)
        return {name: fleet[name] for name in ("num_workers", "workers")}
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{url} is not a Coda server. Check --url.") from None
