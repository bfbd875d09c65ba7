"""Has other workers copy a draining worker's idle sessions, so that their next rounds find KV."""

import asyncio
import logging
import time
from contextlib import suppress

import msgspec

from coda import wire
from coda.gateway.net.link import LinkError
from coda.gateway.workers.drain import MAX_IDLE_MS, Drain, Transfer
from coda.gateway.workers.placement import Placement
from coda.gateway.workers.worker import Worker

logger = logging.getLogger(__name__)

_POLL_S = 0.02
_decode_context = msgspec.json.Decoder(wire.Context | None).decode


async def hand_over(placement: Placement[Worker], worker: Worker, timeout_s: float) -> None:
    """Returns when all is handed over, or `timeout_s` after the worker's last request has ended."""
    drain, num_before, copies = Drain(placement, worker), worker.num_handed_over, set()
    deadline = time.monotonic() + timeout_s
    try:
        while worker.tickets or time.monotonic() < deadline:
            if worker.tickets:
                deadline = time.monotonic() + timeout_s
            while timeout_s and (transfer := drain.begin()):
                copies.add(copy := asyncio.create_task(_copy(worker, transfer, timeout_s)))
                copy.add_done_callback(copies.discard)
                copy.add_done_callback(lambda done, of=transfer: drain.end(of, _tokens(done)))  # type: ignore[misc]
            if drain.is_done:
                break
            await asyncio.sleep(_POLL_S)
        else:
            if timeout_s:
                logger.warning("Worker %s ran out of time to hand over.", worker.link.url)
    finally:
        for copy in copies:
            copy.cancel()
    if num_sessions := worker.num_handed_over - num_before:
        logger.info("Worker %s has handed over %d sessions.", worker.link.url, num_sessions)


def _tokens(copy: asyncio.Task[int]) -> int:
    return 0 if copy.cancelled() else copy.result()


async def _copy(worker: Worker, transfer: Transfer[Worker], timeout_s: float) -> int:
    """The tokens that the heir then holds. After a failure, the session's next round fetches or
    computes them.
    """
    with suppress(LinkError, msgspec.DecodeError, ValueError, RecursionError):
        key = msgspec.json.encode(transfer.session)
        status, body = await worker.link.fetch(wire.CONTEXT_PATH, timeout_s, key)
        context = _decode_context(body) if status == 200 else None
        if context and context.session == transfer.session and context.idle_ms <= MAX_IDLE_MS:
            handed = wire.HandOver(context, transfer.source, transfer.prompt_tokens)
            link, order = transfer.heir.link, msgspec.json.encode(handed)
            status, body = await link.fetch(wire.HAND_OVER_PATH, timeout_s, order)
            return msgspec.json.decode(body, type=int) if status == 200 else 0
    return 0
