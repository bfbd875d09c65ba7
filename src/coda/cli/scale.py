"""`coda scale`."""

import json
import os
from typing import Annotated, Any

from typer import Argument, Option

from coda.errors import UserError
from coda.fleet import FLEET_PATH, MAX_WORKERS
from coda.settings import format_size
from coda.wire import ADMIN_KEY_VARIABLE

_TIMEOUT_S = 10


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
    import http.client
    import urllib.error
    import urllib.request

    from coda.gateway.request.access import check_key

    if not url.startswith(("http://", "https://")):
        raise UserError(f"{url!r} is not a server's URL. Write it like http://127.0.0.1:8000.")
    if not (key := os.environ.get(ADMIN_KEY_VARIABLE)):
        raise UserError(f"Set {ADMIN_KEY_VARIABLE} to the key that the server was started with.")
    check_key(key, ADMIN_KEY_VARIABLE)
    body = None if number is None else json.dumps({"num_workers": number}).encode()
    try:
        request = urllib.request.Request(url + FLEET_PATH, body, method="PUT" if body else "GET")
        request.add_unredirected_header("Authorization", f"Bearer {key}")
        with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as response:
            answer = response.read()
    except urllib.error.HTTPError as error:
        advice = {
            401: f"{ADMIN_KEY_VARIABLE} must be the key that it was started with.",
            403: f"It must be started with {ADMIN_KEY_VARIABLE}, and this must be that key.",
            404: "Only `coda serve --ray` can change its number of workers.",
        }.get(error.code, "Try again shortly.")
        raise UserError(f"{url} answered HTTP {error.code}. {advice}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise UserError(f"Cannot reach {url}: {cause}. Check --url.") from None
    try:
        fleet = json.loads(answer)
        return {name: fleet[name] for name in ("num_workers", "workers")}
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{url} is not a Coda server. Check --url.") from None
