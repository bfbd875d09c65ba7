"""One HTTP request to a running gateway or worker, for the commands that talk to one."""

import os

from coda.errors import UserError
from coda.wire import ADMIN_KEY_VARIABLE

MAX_ANSWER_BYTES = 16 << 20


def admin_key() -> str:
    from coda.gateway.request.access import check_key

    if not (key := os.environ.get(ADMIN_KEY_VARIABLE)):
        raise UserError(f"Set {ADMIN_KEY_VARIABLE} to the key that the server was started with.")
    check_key(key, ADMIN_KEY_VARIABLE)
    return key


def call(
    url: str, route: str, key: str | None, body: bytes | None = None, timeout_s: float = 10
) -> tuple[int, bytes]:
    """The answer's status and body. `route` is like "GET /v1/models"."""
    import http.client
    import urllib.error
    import urllib.request

    if not url.startswith(("http://", "https://")):
        raise UserError(f"{url!r} is not a server's URL. Write it like http://127.0.0.1:8000.")
    method, path = route.split()
    try:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(url + path, body, headers, method=method)
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            response = urllib.request.urlopen(request, timeout=timeout_s)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return response.status, response.read(MAX_ANSWER_BYTES)
    except ValueError:
        raise UserError("The URL or the key has a character that HTTP forbids.") from None
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise UserError(f"Cannot reach {url}: {cause}. Start it, or correct the URL.") from None
