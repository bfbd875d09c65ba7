"""The gateway's HTTP server: its routes, its start and its drain."""

import asyncio
import contextlib
import logging
import re
import resource
import socket
import time
import traceback
from collections.abc import AsyncIterator

from aiohttp import web

from coda.errors import UserError
from coda.gateway import metrics
from coda.gateway.access import Users, bind, check_key, listen
from coda.gateway.body import Body, BodyBudget
from coda.gateway.calls import prepare_call
from coda.gateway.config import GatewayConfig, Timing
from coda.gateway.link import Link
from coda.gateway.monitor import Monitor
from coda.gateway.placement import Placement
from coda.gateway.protocols import (
    CANCEL_RESPONSE,
    ENDPOINTS,
    RETRIEVE_RESPONSE,
    RETRY_AFTER_S,
    ApiError,
    Endpoint,
    Protocol,
)
from coda.gateway.recorder import Recorder, recording
from coda.gateway.relay import Relay, Shared
from coda.gateway.stored import StoredResponses
from coda.gateway.worker import Worker
from coda.policy.routing import Router

logger = logging.getLogger(__name__)
# aiohttp reports a malformed request by quoting it, and so perhaps a prompt.
_muted = logging.Logger("coda.gateway.http", logging.CRITICAL + 1)

_STORED_RESPONSE_PATH = re.compile(r"/v1/responses/[\w-]+(/cancel)?", re.ASCII)
# Reading pauses early until a body has been charged to the budget, which then widens this.
_UNADMITTED_BUFFER_BYTES = 16 * 1024
_CLIENT_LEFT = 499
_FIRST_PROBE_WAIT_S = 1.0
_POLL_S = 0.02


class Gateway:
    def __init__(self, config: GatewayConfig, recorder: Recorder | None) -> None:
        if not config.workers:
            raise UserError("The gateway needs a worker. Pass --worker URL.")
        if config.worker_key is not None:
            check_key(config.worker_key, "The worker key")
        timing, limits = config.timing, config.limits
        links = [Link(url, config.worker_key, timing.health_timeout_s) for url in config.workers]
        if len({link.url for link in links}) < len(links):
            raise UserError("A worker is listed twice. Name each one once.")
        self.url = ""
        self.workers = [Worker(link) for link in links]
        self.placement = Placement(self.workers, Router(config.routing), limits.max_sessions)
        self._config = config
        self._users = Users(config.api_keys)
        self._budget = BodyBudget(limits)
        self._metrics = metrics.Metrics(self.placement, self._budget)
        self._responses = StoredResponses(limits.max_sessions)
        self._shared = Shared(
            self.placement, self._responses, self._metrics, limits, timing, recorder
        )
        self._is_draining = False

    async def wait_ready(self, num_workers: int = 1) -> None:
        while sum(worker.available for worker in self.workers) < num_workers:
            await asyncio.sleep(_POLL_S)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.rel_url.raw_path
        endpoint = ENDPOINTS.get(path) or _stored_response_endpoint(path)
        status = _CLIENT_LEFT
        try:
            try:
                response = await self._answer(request, path, endpoint)
            except ApiError as error:
                response = _refuse(request, endpoint, error)
            status = response.status
            return response
        except ConnectionError:
            raise asyncio.CancelledError from None
        except Exception as error:
            # The exception's message is left out: it might quote the request.
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("A request failed with %s:\n%s", type(error).__name__, frames)
            status = 500
            if request.writer.output_size:
                raise
            return _refuse(request, endpoint, ApiError(500, "The gateway failed. See its log."))
        finally:
            if endpoint:
                self._metrics.count_request(endpoint.name, status)

    async def _answer(
        self, request: web.BaseRequest, path: str, endpoint: Endpoint | None
    ) -> web.StreamResponse:
        if self._is_draining:
            raise ApiError(503, "The gateway is shutting down. Retry shortly.")
        if path == "/health":
            if not any(worker.available for worker in self.workers):
                raise ApiError(503, "No worker is ready.")
            return web.Response()
        user = self._users.identify(request.headers)
        if path == "/metrics":
            text = await self._metrics.render()
            return web.Response(body=text, headers={"Content-Type": metrics.CONTENT_TYPE})
        if endpoint is None:
            raise ApiError(404, f"No such route. The routes are {', '.join(ENDPOINTS)}.")
        if request.headers.get("Upgrade", "").lower() == "websocket":
            raise ApiError(426, "WebSockets are not supported. Use plain HTTP.")
        if request.method != endpoint.method:
            raise ApiError(405, f"This route takes {endpoint.method}.")
        max_requests = self._config.limits.max_requests
        if self._metrics.num_open >= max_requests:
            raise ApiError(429, f"{max_requests} requests are open already. Retry shortly.")
        self._metrics.num_open += 1
        body = Body(self._budget)
        try:
            if endpoint.method == "POST":
                await body.receive(request, self._config.timing.client_timeout_s)
            sessions = self.placement.sessions
            call = prepare_call(request, endpoint, user, body, sessions, self._responses)
            return await Relay(self._shared, request, call).run()
        finally:
            body.release()
            self._metrics.num_open -= 1

    async def drain(self) -> None:
        """Refuse new requests, and give the open ones time to finish."""
        self._is_draining = True
        timeout_s = self._config.timing.drain_timeout_s
        if self._metrics.num_open:
            logger.info("Waiting up to %g s for %d requests.", timeout_s, self._metrics.num_open)
        deadline = time.monotonic() + timeout_s
        while self._metrics.num_open and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)


def _stored_response_endpoint(path: str) -> Endpoint | None:
    if match := _STORED_RESPONSE_PATH.fullmatch(path):
        return CANCEL_RESPONSE if match[1] else RETRIEVE_RESPONSE
    return None


def _refuse(request: web.BaseRequest, endpoint: Endpoint | None, error: ApiError) -> web.Response:
    if "anthropic-version" in request.headers and not (endpoint and endpoint.generates):
        protocol = Protocol.MESSAGES
    else:
        protocol = endpoint.protocol if endpoint else Protocol.COMPLETIONS

    body = error.body_for(protocol)
    response = web.Response(status=error.status, body=body, content_type="application/json")
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(RETRY_AFTER_S)
    elif error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif error.status == 405 and endpoint:
        response.headers["Allow"] = endpoint.method
    if not request.content.is_eof():
        response.force_close()
    return response


def _allow_open_files(num_files: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < num_files:
        wanted = num_files if hard == resource.RLIM_INFINITY else min(num_files, hard)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextlib.asynccontextmanager
async def serve(config: GatewayConfig, sock: socket.socket | None = None) -> AsyncIterator[Gateway]:
    """Serve in the running loop, on `sock` if it is given (see `bind`). Leaving drains.

    The workers need not be up yet: `/health` and the API answer 503 until one is.
    """
    _allow_open_files(4 * config.limits.max_requests + 1024)
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(sock or bind(config))
        recorder = await stack.enter_async_context(
            recording(config.record, config.limits.max_sessions)
        )
        gateway = Gateway(config, recorder)
        server = web.Server(
            gateway.handle,
            handler_cancellation=True,
            auto_decompress=False,
            read_bufsize=_UNADMITTED_BUFFER_BYTES,
            access_log=None,
            logger=_muted,
        )
        runner = web.ServerRunner(server, shutdown_timeout=1.0)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await stack.enter_async_context(_monitoring(gateway, config.timing))
        listen(listener)
        site = web.SockSite(runner, listener, backlog=config.limits.max_requests + 128)
        await site.start()
        stack.push_async_callback(gateway.drain)
        stack.push_async_callback(site.stop)
        gateway.url = site.name
        yield gateway


@contextlib.asynccontextmanager
async def _monitoring(gateway: Gateway, timing: Timing) -> AsyncIterator[None]:
    """Leaving takes every worker out, and so ends with an error whatever is still open."""
    monitors = [Monitor(worker, gateway.placement, timing) for worker in gateway.workers]
    tasks = [asyncio.create_task(monitor.run()) for monitor in monitors]
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_PROBE_WAIT_S):
                for monitor in monitors:
                    await monitor.has_probed.wait()
        yield
    finally:
        for task in tasks:
            task.cancel()
        for worker in gateway.workers:
            worker.available = False
            worker.abort_requests("was cut off by the gateway's shutdown")
        await asyncio.wait(tasks)
