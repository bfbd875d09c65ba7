"""One request's way to an answer: choose a worker, make an attempt, and move on if it fails."""

import random
import time
from dataclasses import dataclass

from aiohttp import web

from coda import wire
from coda.gateway.adapt.adapter import Adapter, Adapting
from coda.gateway.attempt import Attempt, send_heartbeat
from coda.gateway.calls import Call
from coda.gateway.config import GatewayConfig
from coda.gateway.limits.holding import Held, Holding
from coda.gateway.net.client import Client
from coda.gateway.net.link import ConnectError, LinkError
from coda.gateway.prefixes.tracker import Hints, PrefixTracker
from coda.gateway.reporting.metrics import Metrics
from coda.gateway.reporting.recorder import Recorder
from coda.gateway.request.access import ANYONE
from coda.gateway.request.body import Body
from coda.gateway.request.identity import asks_for_compaction
from coda.gateway.request.protocols import OWN_FAILURE, ApiError, Protocol, WorkerError
from coda.gateway.request.replies import Reply
from coda.gateway.workers.events import Observers, log_failure
from coda.gateway.workers.placement import MAX_MOVES, Ticket
from coda.gateway.workers.pool import Pool
from coda.gateway.workers.stored import Stored
from coda.gateway.workers.worker import Worker
from coda.policy.routing import Reason

MAX_FAILED_WORKERS = 2
"""A request that kills its worker must not go on to kill them all. Busy workers do not count."""
_BUSY_STATUSES = (429, 503)


@dataclass(slots=True)
class Shared:
    """What all relays of one gateway have in common."""

    config: GatewayConfig
    pool: Pool
    metrics: Metrics
    recorder: Recorder | None
    observers: Observers
    adapter: Adapter
    holding: Holding
    prefixes: PrefixTracker


class Relay:
    """Until output has reached the client, another worker can take over the request."""

    def __init__(self, shared: Shared, client: Client, call: Call) -> None:
        self._shared, self._client, self._call = shared, client, call
        self._round = call.as_round(client.arrived_at)
        self._adapting = Adapting(shared.adapter, call, client.request.headers)
        self._round.adaptations = self._adapting.applied
        self._reply = Reply(call.endpoint.protocol)
        """What has been read from the latest attempt's answer."""
        self._num_moves = 0

    async def run(self) -> web.StreamResponse:
        """Returns the response for `Client.end`. Raises `ApiError` only if none has begun."""
        round_, client = self._round, self._client
        self._notify("round_started")
        try:
            return await self._try_workers()
        except ConnectionError:
            raise
        except Exception as error:
            if not isinstance(error, ApiError):
                log_failure(f"Request {round_.request_id}", error)
                error = ApiError(500, OWN_FAILURE)
            round_.status, round_.failure = error.status, error.note
            error = self._adapting.restate(error)
            # After an error event of the worker's, the stream has an opening of its own.
            events = None if self._reply.failure else self._adapting.as_stream(error)
            if client.response is None:
                if events:
                    return web.Response(body=events, content_type="text/event-stream")
                raise error from None
            if events:
                await client.write(events)
            elif not self._reply.has_ended:
                self._shared.metrics.broken_streams.inc()
                event = self._call.endpoint.protocol.error_event(error, self._reply.response_id)
                await client.write(self._reply.held + event)
            return client.response
        finally:
            reply = self._reply
            round_.ended_at, round_.cached_tokens = time.monotonic(), reply.cached_tokens
            round_.blocked_s = client.blocked_s
            round_.prompt_tokens = reply.prompt_tokens or round_.prompt_tokens
            round_.is_prompt_estimated = not reply.prompt_tokens
            round_.is_output_estimated = not reply.has_output_count
            if reply.has_ended:
                round_.status, round_.output_tokens = 200, reply.output_tokens
            self._notify("round_ended")

    def _notify(self, event: str) -> None:
        if self._call.endpoint.generates:
            self._shared.observers.notify_soon(event, self._round)

    async def _try_workers(self) -> web.StreamResponse:
        call, shared = self._call, self._shared
        among = [call.pinned] if call.pinned else call.model.workers
        failure = ApiError(503, "No worker is ready. Retry shortly.")
        suspect: tuple[Worker, int] | None = None
        tried: list[Worker] = []
        num_failed, moved_to = 0, None
        while num_failed < MAX_FAILED_WORKERS:
            if call.service_class == wire.BACKGROUND:
                among = await self._wait_for_room(tried)
            worker, ticket = self._choose(among, moved_to)
            if worker is None:
                break
            if tried and worker is not moved_to:
                shared.metrics.retries.inc()
            tried.append(worker)
            attempt = self._new_attempt(worker, ticket)
            num_ejections = worker.num_ejections
            served = True  # Also if the client leaves: the worker has begun on the prompt.
            try:
                response = await attempt.run(self._adapting)
            except ConnectError as error:
                served = False
                # A timeout or a shortage of sockets may be our own overload, so leave it to probes.
                if isinstance(error.__cause__, ConnectionRefusedError):
                    worker.eject(str(error))
            except (LinkError, WorkerError) as error:
                served = False
                if attempt.moved_to and attempt.can_retry:
                    self._num_moves += 1
                    tried.pop()  # It has not failed, and may have to take the request back.
                else:
                    failure = _as_failure(error)
                    is_busy = failure.status in _BUSY_STATUSES
                    if not attempt.can_retry or (failure.status < 500 and not is_busy):
                        break
                    suspect = None if is_busy else (worker, num_ejections)
                    num_failed += not is_busy
            else:
                if ticket:
                    self._remember_response(ticket)
                    worker.num_failures = 0
                    # One that has left service since then may be back, with the cause mended.
                    if suspect and suspect[0].num_ejections == suspect[1]:
                        suspect[0].count_failure()
                return response
            finally:
                if ticket:
                    self._finish(ticket, served)
            others = () if call.pinned else shared.pool.models.workers_of(call.model)
            among, moved_to = [w for w in others if w not in tried], attempt.moved_to
        try:
            raise failure
        finally:
            del failure  # Its traceback refers to this frame, and so to the body.

    async def _wait_for_room(self, tried: list[Worker]) -> list[Worker]:
        call, client, pool = self._call, self._client, self._shared.pool

        def workers() -> list[Worker]:
            able = [call.pinned] if call.pinned else pool.models.workers_of(call.model)
            return [worker for worker in able if worker not in tried]

        async def heartbeat() -> None:
            is_due = time.monotonic() >= self._round.started_at + timing.header_wait_s
            if call.wants_stream and (is_due or client.response is not None):
                await send_heartbeat(client, call.endpoint.protocol)

        timing, last = self._shared.config.timing, pool.placement.sessions.get(call.session or "")
        held = Held(call.model.name, call.caller.id, workers, last.worker if last else None)
        return await self._shared.holding.wait(held, heartbeat)

    def _choose(
        self, among: list[Worker] | None, moved_to: Worker | None
    ) -> tuple[Worker | None, Ticket[Worker] | None]:
        call, placement = self._call, self._shared.pool.placement
        if not call.endpoint.generates:
            ready = [w for w in (placement.workers if among is None else among) if w.available]
            return (random.choice(ready) if ready else None), None
        if moved_to and moved_to.available:
            among = [moved_to]
        ticket = placement.place(
            call.session,
            call.size,
            is_side_call=call.is_side_call,
            among=among,
            service_class=call.service_class,
        )
        if ticket is None:
            return None, None
        if (worker := ticket.decision.worker) is moved_to:
            ticket.decision.reason = Reason.MOVED
        self._shared.metrics.count_decision(ticket.decision)
        if call.session and not call.is_side_call:
            worker.round_ends.pop(call.session, None)  # The session is no longer idle.
        round_ = self._round
        round_.decision, round_.placed_at = ticket.decision, time.monotonic()
        round_.prompt_tokens, round_.response_id = ticket.round.num_tokens, None
        round_.num_attempts += 1
        self._notify("round_placed")
        return worker, ticket

    def _new_attempt(self, worker: Worker, ticket: Ticket[Worker] | None) -> Attempt:
        round_, call = self._round, self._call

        def on_sent(body: Body) -> None:
            if ticket:
                compacts = asks_for_compaction(self._client.request.headers)
                continues = call.pinned is not None
                hints = Hints(call.endpoint.protocol, call.names_session, continues, compacts)
                self._shared.prefixes.note_sent(round_, hints, body.take_sent())

        def on_first_output() -> None:
            if ticket:
                round_.first_token_at, ticket.keeper = time.monotonic(), None
                self._remember_response(ticket)
                self._shared.metrics.first_event.observe(round_.first_token_at - round_.started_at)
                self._notify("round_first_token")

        def move(other: Worker) -> bool:
            return other in self._shared.pool.models.workers_of(call.model) and attempt.move(other)

        config, headers = self._shared.config, ""
        if ticket and ticket.source:
            headers += f"{wire.SOURCE_HEADER}: {ticket.source}\r\n"
        if self._num_moves:
            headers += f"{wire.AGE_HEADER}: {(time.monotonic() - round_.started_at) * 1e3:.0f}\r\n"
        if ticket and worker.remote and self._num_moves < MAX_MOVES and not call.pinned:
            ticket.tag, ticket.move = call.tag, move
        attempt = Attempt(
            call, self._client, worker, round_, config, on_sent, on_first_output, headers
        )
        self._reply = attempt.reply
        return attempt

    def _remember_response(self, ticket: Ticket[Worker]) -> None:
        call, placed = self._call, ticket.round
        self._round.response_id = self._reply.response_id
        if call.endpoint.protocol is Protocol.RESPONSES and self._reply.response_id:
            stored = Stored(placed.worker, placed.epoch, call.session, call.size)
            self._shared.pool.responses.add(call.caller.id, self._reply.response_id, stored)

    def _finish(self, ticket: Ticket[Worker], served: bool) -> None:
        call, reply = self._call, self._reply
        shared, placed = self._shared, ticket.round
        ticket.move = None  # It refers back to the ticket, and so would keep the body alive.
        shared.pool.placement.finish(ticket, served=served, prompt_tokens=reply.prompt_tokens)
        if ticket.is_background:
            shared.holding.release()
        else:
            placed.worker.interactive_at = time.monotonic()
        if not reply.has_ended or reply.is_unread:
            return
        tools = self._round.tools = reply.tools if call.stated_tools is None else call.stated_tools
        if call.is_side_call:
            return
        if call.session and shared.pool.placement.sessions.get(call.session) is placed:
            placed.worker.note_round_end(call.session, tools)
        if shared.recorder:
            counts = placed.num_tokens, reply.output_tokens
            times = self._round.started_at, time.monotonic()
            is_exact = reply.prompt_tokens and reply.has_output_count
            user = None if call.caller is ANYONE else call.caller.id
            shared.recorder.add(call.session, *counts, tools, *times, not is_exact, user)


def _as_failure(error: LinkError | WorkerError) -> ApiError:
    if isinstance(error, LinkError):
        return ApiError(502, f"The worker {error}.")
    if error.status == 401:
        return ApiError(502, "The worker refused the gateway's key. Check --worker-key.")
    if error.status < 400:
        return ApiError(502, f"The worker answered with a redirect (HTTP {error.status}).")
    return error
