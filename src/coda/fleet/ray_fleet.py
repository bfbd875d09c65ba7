"""Keeps a changeable number of workers on a Ray cluster, each in a placement group of its own.

Ray decides where a worker goes and when a node is dead. On that node, a `Keeper` actor restarts the
worker's process. If the node or the actor is lost, the worker is placed again.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from coda.errors import UserError
from coda.fleet import restarting, scaling
from coda.fleet.local import STOP_TIMEOUT_S, cancel, next_delay
from coda.fleet.ray_keeper import Keeper, Launch
from coda.fleet.ray_places import HostDram, Need
from coda.fleet.scaling import FleetStatus, State, WorkerStatus
from coda.gateway.server import Gateway

_REPORT_WAIT_AFTER_S = 5


@dataclass(eq=False)
class _Slot:
    """One wanted worker. The slot and its name remain when the worker moves to another node."""

    name: str
    host: str | None = None
    url: str | None = None
    dram_bytes: int | None = None
    keeper: Any = None
    is_leaving: bool = False
    task: asyncio.Task[None] = field(init=False)


def need_of(flags: list[str]) -> Need:
    return Need.of(flags, cluster_has_gpu=Need("GPU", 1).room(ray.nodes()) > 0)


def room_for(need: Need) -> int:
    return need.room(ray.nodes())


class RayFleet:
    def __init__(
        self, launch: Launch, need: Need, num_workers: int, say: Callable[[str], None]
    ) -> None:
        self._launch, self._need, self._num_at_start, self._say = launch, need, num_workers, say
        self._slots: list[_Slot] = []
        self._retirements: set[asyncio.Task[None]] = set()
        self._dram: dict[str, HostDram] = {}
        self._measuring = asyncio.Lock()
        self._actor_class = ray.remote(Keeper)
        # Calls to Ray's head node block, and this loop also relays every stream. One thread
        # keeps them in order.
        self._thread = ThreadPoolExecutor(1, "coda-ray")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._has_served: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        try:
            yield
        finally:
            await cancel(*self._retirements, *(slot.task for slot in self._slots))
            self._thread.shutdown()

    async def join(self, gateway: Gateway) -> None:
        """Returns once one worker serves. Until then a failure to start is fatal."""
        self._pool = gateway.pool
        scaling.mount(gateway, self.status, self.resize)
        restarting.mount(gateway, self._restart)
        self.resize(self._num_at_start)
        await self._has_served
        await gateway.wait_ready(1)

    def resize(self, num_workers: int) -> None:
        """Add or remove workers. Those that do not serve yet are removed first."""
        staying = [slot for slot in self._slots if not slot.is_leaving]
        staying.sort(key=lambda slot: (self._state(slot) is not State.SERVING, slot.host is None))
        for slot in staying[num_workers:]:
            slot.is_leaving = True
            self._retirements.add(task := asyncio.create_task(self._retire(slot)))
            task.add_done_callback(self._retirements.discard)
        taken = {slot.name for slot in self._slots}
        names = (name for i in count() if (name := f"worker {i}") not in taken)
        for _ in range(num_workers - len(staying)):
            self._slots.append(slot := _Slot(next(names)))
            slot.task = asyncio.create_task(self._keep(slot))

    def status(self) -> FleetStatus:
        workers = [
            WorkerStatus(slot.name, self._state(slot), slot.host, slot.url, slot.dram_bytes)
            for slot in self._slots
        ]
        return FleetStatus(sum(not slot.is_leaving for slot in self._slots), workers)

    def _restart(self, url: str) -> bool:
        """The worker keeps its node and its address."""
        if slot := next((slot for slot in self._slots if slot.url == url), None):
            slot.keeper.restart.remote()
        return slot is not None

    def _state(self, slot: _Slot) -> State:
        worker = self._pool.find(slot.url) if slot.url else None
        if slot.is_leaving or (worker and worker.is_draining):
            return State.DRAINING
        if worker and worker.available:
            return State.SERVING
        return State.STARTING if slot.host else State.WAITING

    async def _retire(self, slot: _Slot) -> None:
        if slot.url:
            await self._pool.remove(slot.url)
        slot.task.cancel()
        await asyncio.wait([slot.task])
        self._slots.remove(slot)
        self._say(f"{slot.name} is removed.")

    async def _keep(self, slot: _Slot) -> None:
        delay_s = 0.0
        while not slot.is_leaving:
            await asyncio.sleep(delay_s)
            async with AsyncExitStack() as stack:
                try:
                    await self._run_once(slot, stack)
                except Exception as error:
                    who = f"{slot.name} on {slot.host}" if slot.host else slot.name
                    if _is_loss(error):
                        self._say(f"{who} was lost with its Ray node or actor; replacing it.")
                    elif self._has_served.done():
                        self._say(f"{who}: {_cause(error)}")
                    else:
                        self._has_served.set_exception(UserError(f"{who}: {_cause(error)}"))
                        return
                    delay_s = 0 if slot.url else next_delay(delay_s)

    async def _run_once(self, slot: _Slot, stack: AsyncExitStack) -> None:
        """Place and run the slot's worker until an exception. `stack` then undoes each step."""
        stack.callback(self._vacate, slot)
        group, keeper = await stack.enter_async_context(self._keeper())
        locating = asyncio.ensure_future(keeper.node_id.remote())
        stack.push_async_callback(cancel, locating)
        await asyncio.wait([locating], timeout=_REPORT_WAIT_AFTER_S)
        if not locating.done() and await self._is_pending(group):
            self._say(f"{slot.name} waits for a Ray node with {self._need} free.")
        flags = await self._reserve_tiers(slot, keeper, await locating)

        stack.push_async_callback(_stop, keeper)
        relaying = asyncio.create_task(self._relay_log(keeper))
        stack.push_async_callback(cancel, relaying)
        threads = 0 if self._need.is_gpu else self._need.amount
        slot.url = await keeper.start.remote(slot.name, self._launch, flags, threads)
        assert slot.url is not None
        slot.keeper = keeper
        self._pool.add(slot.url)
        stack.push_async_callback(self._pool.remove, slot.url, timeout_s=0)
        self._say(f"{slot.name} serves on {slot.host}, at {slot.url}.")
        if not self._has_served.done():
            self._has_served.set_result(None)
        await relaying

    @asynccontextmanager
    async def _keeper(self) -> AsyncIterator[tuple[Any, Any]]:
        """A new placement group, and the actor in it. Calls wait until a node has room."""
        need = self._need

        def create() -> tuple[Any, Any]:
            group = ray.util.placement_group([{need.resource: need.amount}])
            options = self._actor_class.options(
                num_cpus=0 if need.is_gpu else need.amount,
                num_gpus=need.amount if need.is_gpu else 0,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group),
            )
            return group, options.remote()

        creating = self._thread.submit(create)
        try:
            yield await asyncio.wrap_future(creating)
        finally:
            self._thread.submit(lambda: ray.util.remove_placement_group(creating.result()[0]))

    async def _is_pending(self, group: Any) -> bool:
        asking = self._thread.submit(ray.util.placement_group_table, group)
        return bool((await asyncio.wrap_future(asking))["state"] != "CREATED")

    async def _reserve_tiers(self, slot: _Slot, keeper: Any, node_id: str) -> list[str]:
        """Reserve the worker's share of its host's DRAM, and return its DRAM and disk flags."""
        nodes = await asyncio.wrap_future(self._thread.submit(ray.nodes))
        host = slot.host = next(n["NodeManagerHostname"] for n in nodes if n["NodeID"] == node_id)
        room = self._need.room(node for node in nodes if node["NodeManagerHostname"] == host)
        async with self._measuring:
            if host not in self._dram:
                measured = keeper.dram_budget.remote(self._launch, self._need.is_gpu, max(room, 1))
                self._dram[host] = HostDram(await measured)
        dram = self._dram[host]
        slot.dram_bytes = dram.take(slot.name, room)
        got_no_dram = dram.budget_bytes and not slot.dram_bytes
        return [f"--dram={slot.dram_bytes}", *(() if got_no_dram else self._launch.disk_flags)]

    async def _relay_log(self, keeper: Any) -> None:
        while True:
            for line in await keeper.next_lines.remote():
                self._say(line)

    def _vacate(self, slot: _Slot) -> None:
        if slot.host and (dram := self._dram.get(slot.host)):
            dram.parts.pop(slot.name, None)
            if not dram.parts:
                del self._dram[slot.host]  # The host's next worker measures its DRAM again.
        slot.host = slot.url = slot.dram_bytes = slot.keeper = None


async def _stop(keeper: Any) -> None:
    """Stop the worker before its group is removed, or Ray would hand out GPUs still in use."""
    with suppress(RayError, TimeoutError):
        async with asyncio.timeout(2 * STOP_TIMEOUT_S):
            await keeper.stop.remote()


def _is_loss(error: Exception) -> bool:
    """Whether Ray lost the node or the actor. Any other error is a failure to start."""
    has_failed = isinstance(error, RayTaskError) or getattr(error, "actor_init_failed", False)
    return isinstance(error, RayError) and not has_failed


def _cause(error: Exception) -> str:
    if isinstance(cause := getattr(error, "cause", None), UserError):
        return str(cause)
    last_line = str(error).strip().rpartition("\n")[2]
    return f"Ray could not start it: {last_line}\nEvery node needs the same Coda, vLLM and Ray."
