"""Runs vLLM's `p2p` tier on a thread of its own, beside vLLM's tiering manager and not under it.

Under the manager, that tier would let other hosts write into the DRAM tier, unchecked, and would
enter the manager from its polling thread. Here it moves only staged rows (`staging.py`), and the
scheduler shares nothing with this thread but questions and pulls.
"""

import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Any

from vllm.v1.kv_offload.base import ScheduleEndContext

from coda.engine.compat import nixl_progress
from coda.engine.log import logger
from coda.engine.start import network
from coda.engine.tiers.remote.inbox import Inbox
from coda.engine.tiers.remote.outbox import Outbox
from coda.engine.tiers.remote.staging import Staging
from coda.engine.tiers.remote.transfers import Pull, Question
from coda.engine.tiers.secondary import READ_THREADS, PeerStore, Store

BUSY_POLL_S = 0.0005
IDLE_POLL_S = 0.02
LINGER_S = 1.0
"""After a reader's last lookup, the thread polls quickly for this long."""
ENGINE_IDLE_S = 0.01
"""vLLM would take an empty step each millisecond, and this thread would wait for the GIL."""


class P2pExchange:
    def __init__(
        self,
        where: str,
        spec: Any,
        chunk_bytes: int,
        fingerprint: str,
        dram: PeerStore,
        disk: Store | None,
        now_ms: Callable[[], float] = lambda: time.time() * 1e3,
    ) -> None:
        """`where` is the value of `--remote-kv`. Other hosts may read `dram` and `disk`."""
        place = network.prepare(where)
        os.environ.setdefault("UCX_NET_DEVICES", ",".join(place.devices))
        from vllm.v1.kv_offload.tiering.p2p.manager import P2PSecondaryTierManager

        with socket.create_server((place.ip, 0)) as probe:
            port = probe.getsockname()[1]
        self.address, staging = f"{place.ip}:{port}", Staging(chunk_bytes)
        with nixl_progress.sleeping_when_idle():
            self._p2p = P2PSecondaryTierManager(
                spec,
                staging.rows.data,
                host=place.ip,
                port=port - spec.config.parallel.data_parallel_index,  # vLLM adds it.
                num_threads=0,
            )
        self._copiers, job_ids = ThreadPoolExecutor(READ_THREADS, "coda-remote"), count()
        self._outbox = Outbox(staging, fingerprint, dram, disk, self._copiers, job_ids)
        self._inbox = Inbox(self._p2p, staging, fingerprint, self._copiers, job_ids, now_ms)
        self._has_news, self._is_closing = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="coda-exchange", daemon=True)
        self._thread.start()
        logger.info(
            "Other hosts can fetch KV at %s, and through UCX on %s. Neither asks for a key.",
            self.address,
            os.environ["UCX_NET_DEVICES"],
        )

    def ask(self, question: Question) -> None:
        self._inbox.arrivals.append(question)
        self._has_news.set()

    def pull(self, pull: Pull) -> None:
        self._inbox.arrivals.append(pull)
        self._has_news.set()

    def idle(self, pull: Pull) -> None:
        pull.ended.wait(ENGINE_IDLE_S)

    def close(self) -> None:
        self._is_closing = True
        self._has_news.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._is_closing:
                self._poll()
                is_serving = time.monotonic() - self._outbox.asked_at < LINGER_S
                self._wait(BUSY_POLL_S if is_serving or self._inbox.is_busy else IDLE_POLL_S)
        except Exception:
            logger.exception("The remote tier has failed. It misses until the worker restarts.")
            self.address = ""
        self._copiers.shutdown(cancel_futures=True)
        self._inbox.give_up()
        while not self._is_closing:
            self._wait(None)
            self._inbox.give_up()
        self._p2p.shutdown()

    def _poll(self) -> None:
        ended = {result.job_id: result.success for result in self._p2p.get_finished_jobs()}
        self._p2p.report_demand(self._outbox)
        self._outbox.take_back_bays(list(ended))
        self._p2p.serve_external_requests(self._outbox)
        self._inbox.advance(ended)
        self._p2p.on_schedule_end(ScheduleEndContext((), ()))

    def _wait(self, timeout_s: float | None) -> None:
        self._has_news.wait(timeout_s)
        self._has_news.clear()
