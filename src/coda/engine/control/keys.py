"""The key that guards every route of a worker. It needs nothing of vLLM, so it works with any."""

import hmac
import os
from collections.abc import Iterable

from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from coda import wire
from coda.engine.compat import support


class KeyCheck:
    """ASGI middleware. vLLM's own `--api-key` leaves routes such as `/invocations` open."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._key = os.environ.get(wire.WORKER_KEY_VARIABLE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self.admits(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await needs_key()(scope, receive, send)

    def admits(self, scope: Scope) -> bool:
        return not self._key or scope["path"] == "/health" or bears(scope, [self._key])


class Bare(KeyCheck):
    """Stands in for `WorkerFront` where that is off. It tells the gateway so, for its alert."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") == wire.SNAPSHOT_PATH and self.admits(scope):
            return await JSONResponse({"off": list(support.off())}, 404)(scope, receive, send)
        await super().__call__(scope, receive, send)


def bears(scope: Scope, keys: Iterable[str]) -> bool:
    given = dict(scope["headers"]).get(b"authorization", b"")
    return any(hmac.compare_digest(given, f"Bearer {key}".encode()) for key in keys)


def needs_key() -> Response:
    return error(401, "This worker needs its key. Send requests to the gateway.")


def error(status: int, message: str) -> Response:
    return JSONResponse({"error": {"message": message, "code": status}}, status)
