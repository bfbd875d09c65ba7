"""The gateway's HTTP server: its routes, its start-up and its graceful shutdown."""

import asyncio
import contextlib
import logging
import resource
import socket
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any

import msgspec
from aiohttp import web

from coda.gateway.adapt.adapter import Adapter
from coda.gateway.calls import prepare_call, refused_round, request_id_of
from coda.gateway.config import GatewayConfig
from coda.gateway.connect.routes import Connect
from coda.gateway.dashboard.routes import Dashboard
from coda.gateway.history.keeper import History
from coda.gateway.history.routes import HistoryRoutes
from coda.gateway.limits.holding import Holding
from coda.gateway.limits.seats import OVERDRAFT, Seat, Seats
from coda.gateway.net.accept import accepting
from coda.gateway.net.client import Client
from coda.gateway.net.tls import Certificate, trusting
from coda.gateway.port import bind, listen
from coda.gateway.prefixes.tracker import PrefixTracker
from coda.gateway.relay import Relay, Shared
from coda.gateway.reporting import metrics
from coda.gateway.reporting.logs import RoundLog
from coda.gateway.reporting.recorder import Recorder, recording
from coda.gateway.reporting.scores import Scores
from coda.gateway.request.access import Access, Caller, Handler, Users, check_key
from coda.gateway.request.body import Body
from coda.gateway.request.memory import Budget, Share
from coda.gateway.request.protocols import (
    BUDGET_SPENT,
    ENDPOINTS,
    OWN_FAILURE,
    ApiError,
    Endpoint,
    Protocol,
    no_such_route,
    stored_response_endpoint,
)
from coda.gateway.workers.discovery import Discovery
from coda.gateway.workers.events import CLIENT_LEFT, Observers, log_failure, spawn
from coda.gateway.workers.pool import Pool

logger = logging.getLogger(__name__)
# aiohttp reports a malformed request by quoting it, which could put a prompt in the log.
_muted = logging.Logger("coda.gateway.http", logging.CRITICAL + 1)

# aiohttp buffers only this much of a body until `Body.receive` has reserved memory for it.
_UNADMITTED_BUFFER_BYTES = 16 * 1024
_UNCHARGED_ANSWER_BYTES = 256 * 1024
_FIRST_SNAPSHOT_WAIT_S = 2.0
_POLL_S = 0.02
_SHUTTING_DOWN = "The gateway is shutting down. Retry shortly."


class Gateway:
    def __init__(self, config: GatewayConfig, recorder: Recorder | None) -> None:
        if config.worker_key is not None:
            check_key(config.worker_key, "The worker key")
        if config.worker_ca:
            trusting(config.worker_ca)
        limits = config.limits
        self.url, self.config = "", config
        self.users = Users(config)
        self.prefixes = PrefixTracker()
        self.observers = Observers(self.prefixes, *([RoundLog()] if config.logs_rounds else []))
        self.pool = pool = Pool(config, self.observers)
        self.workers, self.placement, self.models = pool.workers, pool.placement, pool.models
        self._bodies = Budget(max(limits.max_buffered_bytes, 2 * limits.max_body_bytes))
        self._answers = Budget(limits.max_answer_memory_bytes, _UNCHARGED_ANSWER_BYTES)
        self.scores = Scores(config.slo)
        self.observers.append(self.scores)
        self.metrics = metrics.Metrics(self.placement, self._bodies, self._answers, self.scores)
        self.history = History(config, pool)
        self.metrics.register(self.history)
        self.metrics.register(self.prefixes.metrics)
        adapter = Adapter(config, self.metrics)
        self.seats, self.holding = Seats(config, pool.models, self._bodies), Holding(config)
        self.history.ledger.on_use = self.seats.budgets.count
        self.metrics.register(self.seats)
        self.metrics.register(self.holding)
        self._shared = Shared(
            config,
            pool,
            self.metrics,
            recorder,
            self.observers,
            adapter,
            self.holding,
            self.prefixes,
        )
        self._mounted: dict[str, dict[str, tuple[Handler, Access]]] = {}
        self._is_draining = False

    def mount(self, method: str, path: str, handler: Handler, access: Access) -> None:
        """Add a route. The handler may raise `ApiError`."""
        self._mounted.setdefault(path, {})[method] = handler, access

    def cards_for(self, caller: Caller) -> list[dict[str, Any]]:
        """The entries of `/v1/models` for the models that this user may call."""
        return [card for card in self.models.cards() if self.seats.allows(caller, card["id"])]

    async def wait_ready(self, num_workers: int = 1) -> None:
        while sum(worker.is_healthy for worker in self.workers) < num_workers:
            await asyncio.sleep(_POLL_S)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """An API request counts as open until its last byte has left or its client has gone."""
        path = request.rel_url.raw_path
        endpoint = ENDPOINTS.get(path) or stored_response_endpoint(request.method, path)
        timeout_s = self.config.timing.client_timeout_s
        client = Client(request, request_id_of(request.headers), timeout_s)
        status, memory = CLIENT_LEFT, Share(self._answers)
        seat = None  # Only a request whose key was accepted counts as open.
        try:
            try:
                if endpoint:
                    seat = Seat(self.seats, self.users.identify(request.headers))
                    self.metrics.num_open += 1
                    response = await self._answer(client, seat, endpoint, memory)
                else:
                    response = await self._answer_own(request, path)
            except ApiError as error:
                response = _refuse(request, endpoint, error)
            except ConnectionError:
                raise
            except Exception as error:
                log_failure(f"Request {client.request_id}", error)
                response = _refuse(request, endpoint, ApiError(500, OWN_FAILURE))
            await client.end(response)
            status = response.status
            await client.wait_until_sent()
            return response
        except ConnectionError:
            client.disconnect()  # A mere close would wait for the client to read what is buffered.
            raise asyncio.CancelledError from None
        finally:
            memory.resize(0)
            if seat:
                self.metrics.num_open -= 1
                self.seats.leave(seat)
            if endpoint:
                self.metrics.count_request(endpoint.name, status)

    async def _answer(
        self, client: Client, seat: Seat, endpoint: Endpoint, memory: Share
    ) -> web.StreamResponse:
        request = client.request
        if request.headers.get("Upgrade", "").lower() == "websocket":
            raise ApiError(426, "WebSockets are not supported. Use plain HTTP.")
        if request.method != endpoint.method:
            raise ApiError(405, f"This route takes {endpoint.method}.")
        if endpoint.name == "models" and self.models.cards():
            self._check_ready()
            cards = self.cards_for(seat.caller)
            listing = msgspec.json.encode({"object": "list", "data": cards})
            return web.Response(body=listing, content_type="application/json")
        body = Body(self._bodies, self.config.limits.max_body_bytes)
        try:
            try:
                await self._receive(request, endpoint, seat, body)
                call = prepare_call(client, endpoint, seat, body, memory, self.pool)
            except ApiError as error:
                if endpoint.generates:
                    refused = refused_round(client, endpoint, seat.caller, error)
                    refused.model, refused.service_class = seat.asked
                    self.observers.notify_soon("request_refused", refused)
                if events := self._shared.adapter.answer_too_large(client, seat.caller.id, error):
                    return web.Response(body=events, content_type="text/event-stream")
                raise
            return await Relay(self._shared, client, call).run()
        finally:
            body.release()

    async def _receive(
        self, request: web.BaseRequest, endpoint: Endpoint, seat: Seat, body: Body
    ) -> None:
        if self._is_draining:
            raise ApiError(503, _SHUTTING_DOWN)
        self.seats.take(seat, generates=endpoint.generates)
        if request.method == "POST":
            await body.receive(request, self.config.timing.client_timeout_s)

    async def _answer_own(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        if path == "/health/live":
            return web.Response()
        if path == "/health":
            self._check_ready()
            return web.Response()
        methods = self._mounted.get(path, {})
        handler, access = methods.get(request.method, (None, Access.USER))
        caller = self.users.identify(request.headers, access)
        if handler:
            return await handler(request, caller)
        if methods:
            raise ApiError(405, f"This route takes {' or '.join(methods)}.")
        if path == "/metrics":
            text = await self.metrics.render()
            return web.Response(body=text, headers={"Content-Type": metrics.CONTENT_TYPE})
        raise no_such_route(path)

    def _check_ready(self) -> None:
        if self._is_draining:
            raise ApiError(503, _SHUTTING_DOWN)
        if not any(worker.available for worker in self.workers):
            raise ApiError(503, "No worker is ready.")

    async def drain(self) -> None:
        """Refuse new requests, and give the open ones time to finish."""
        self._is_draining = True
        timeout_s = self.config.timing.drain_timeout_s
        if self.metrics.num_open:
            logger.info("Waiting up to %g s for %d requests.", timeout_s, self.metrics.num_open)
        deadline = time.monotonic() + timeout_s
        while self.metrics.num_open and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)
        await self.history.wait_for_accounts()


def _refuse(request: web.BaseRequest, endpoint: Endpoint | None, error: ApiError) -> web.Response:
    if "anthropic-version" in request.headers and not (endpoint and endpoint.generates):
        protocol = Protocol.MESSAGES
    else:
        protocol = endpoint.protocol if endpoint else Protocol.COMPLETIONS

    body = error.body_for(protocol)
    response = web.Response(status=error.status, body=body, content_type="application/json")
    if error.code == BUDGET_SPENT:
        # Given a Retry-After, OpenCode would sleep until midnight, and Codex would try again.
        response.headers["X-Should-Retry"] = "false"
    elif error.status in (429, 503):
        response.headers["Retry-After"] = str(error.retry_after_s)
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
    """Serve in the running loop, on `sock` if it is given (see `bind`). Drains on exit.

    The workers need not be up yet: `/health` and the API answer 503 until one is.
    """
    # Two sockets for each request, in both classes, of a few models.
    _allow_open_files(16 * OVERDRAFT * config.limits.max_requests + 1024)
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(sock or bind(config))
        recorder = await stack.enter_async_context(
            recording(config.record, config.limits.max_sessions)
        )
        gateway = Gateway(config, recorder)
        history = gateway.history
        dashboard = Dashboard(config, gateway.pool, history, gateway.scores)
        gateway.observers += history.ledger, history.drains  # Last: others complete each round.
        await stack.enter_async_context(history.running())
        gateway.seats.budgets.resume(await history.usage_today())
        for route in (*dashboard.routes(), *HistoryRoutes(history, config.has_keys).routes()):
            gateway.mount(*route)
        for route in Connect(config, gateway.cards_for).routes():
            gateway.mount(*route)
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
        stack.push_async_callback(gateway.pool.close)
        discovery, interval_s = Discovery(config, gateway.pool), config.timing.reload_interval_s
        await discovery.start()
        await stack.enter_async_context(_in_background(discovery.watch()))
        await stack.enter_async_context(_in_background(gateway.users.watch(interval_s)))
        await stack.enter_async_context(_in_background(gateway.holding.watch()))
        tls = None
        if config.tls_cert:
            certificate = Certificate(config.tls_cert, config.tls_key)
            await stack.enter_async_context(_in_background(certificate.watch(interval_s)))
            tls = certificate.context
        await gateway.pool.settle(_FIRST_SNAPSHOT_WAIT_S)
        listen(listener, backlog=config.limits.max_requests + 128)
        host, port = listener.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host
        gateway.url = f"{'https' if tls else 'http'}://{host}:{port}"
        stack.push_async_callback(gateway.drain)
        stack.enter_context(accepting(listener, server, tls))
        yield gateway


@contextlib.asynccontextmanager
async def _in_background(work: Coroutine[None, None, None]) -> AsyncIterator[None]:
    task = spawn(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
