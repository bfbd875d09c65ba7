"""Makes a worker exit when its engine core has died or hangs, so that any supervisor restarts it.

vLLM's `/health` notices only a core that has exited. Even then its server waits for every open
request before it exits, and a request that has called into the core waits forever.
"""

import asyncio
from typing import Any

from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.engine.exceptions import EngineDeadError

from coda import liveness
from coda.engine.log import logger

CLOSE_TIMEOUT_S = 2
"""Once the engine has ended, how long clients get to finish sending and reading."""
CPU_STEP_FACTOR = 12
"""Without a GPU, one step of a prefill can take many minutes."""


class Watchdog:
    """Runs in the API server. `state` is that of vLLM's app."""

    def __init__(self, state: Any) -> None:
        self.has_given_up = False
        """The core hangs. If a GPU's driver keeps it from dying, only `/health` can say so."""
        self._engine = state.engine_client
        # vLLM stops the engine first, after any drain, and only then asks uvicorn to shut down.
        state.server.config.timeout_graceful_shutdown = CLOSE_TIMEOUT_S
        self._tasks = [asyncio.create_task(job()) for job in (self._ping, self._fail_calls)]

    async def _ping(self) -> None:
        """The core answers between two steps, so a prefill of many steps is never silent."""
        # With several API servers, another process owns the core, and only the time can be judged.
        manager = self._engine.engine_core.resources.engine_manager
        # Ray's processes are not the core's children, so an idle core is then no sign of a hang.
        uses_ray = self._engine.vllm_config.parallel_config.use_ray
        pids = [process.pid for process in manager.processes] if manager else []
        max_step_s = envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
        max_step_s *= CPU_STEP_FACTOR if current_platform.is_cpu() else 1
        while not self._engine.errored:
            answer = asyncio.gather(self._engine.is_sleeping(), return_exceptions=True)
            if fault := await liveness.watch(answer, pids, max_step_s, may_idle=uses_ray):
                logger.error("The engine core %s. Ending it, so that the worker exits.", fault)
                self.has_given_up = True
                liveness.kill(liveness.family(pids))
                return
            await asyncio.sleep(liveness.TICK_S)

    async def _fail_calls(self) -> None:
        """Relies on `utility_results` holding a future for each call that waits for the core."""
        while not self._engine.errored:
            await asyncio.sleep(liveness.TICK_S / 4)
        for call in list(self._engine.engine_core.utility_results.values()):
            if not call.done():
                call.set_exception(EngineDeadError())
