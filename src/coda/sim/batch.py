"""Several simulations at once, one on each core."""

import gc
import logging
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from coda.bench.metrics import Result
from coda.bench.workload import Load
from coda.costs.setup import Setup
from coda.engine.compat import versions
from coda.errors import UserError
from coda.settings import Policy, Slo
from coda.sim import DEFAULT_SETUP, setups
from coda.traces.model import Session

if TYPE_CHECKING:
    from coda.sim.run import Simulation

C = TypeVar("C")
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Case:
    """With the trace, all that a result depends on."""

    load: Load
    setup: Setup
    policy: Policy
    num_workers: int = 1
    slo: Slo = field(default_factory=Slo)
    num_hosts: int = 1
    link_gbit: float | None = None
    """Each host's link, in Gbit/s. Without one, KV stays on its host."""

    @property
    def workers_per_host(self) -> int:
        return setups.workers_per_host(self.num_workers, self.num_hosts)


def simulate(sessions: Sequence[Session], case: Case) -> Result:
    return described(simulation(sessions, case).run(case.slo), case)


def simulation(sessions: Sequence[Session], case: Case) -> "Simulation":
    from coda.sim.run import Simulation

    return Simulation(
        sessions,
        case.load,
        case.setup,
        case.policy,
        case.num_workers,
        num_hosts=case.num_hosts,
        link_gbit=case.link_gbit,
    )


def described(result: Result, case: Case) -> Result:
    link = f", links of {case.link_gbit:g} Gbit/s" if case.link_gbit else ""
    return replace(
        result,
        model=setups.describe(case.setup, case.num_workers, case.num_hosts) + link,
        notes=setups.caveats(case.setup, case.policy),
    )


def import_engine() -> None:
    """It takes seconds, so it is done before any fork. vLLM would log each worker to stdout."""
    if mismatch := versions.mismatch():
        raise UserError(f"{mismatch}. The simulator needs vllm=={versions.TESTED_VLLM}.")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    _warm_up()


@cache
def _warm_up() -> None:
    logging.getLogger("torch.utils.cpp_extension").disabled = True  # It misses CUDA, aloud.
    import coda.sim.run  # noqa: F401
    from coda.engine.virtual.config import engine_config

    engine_config(setups.named(DEFAULT_SETUP).capacity, Policy())  # vLLM imports more here.
    gc.freeze()  # Or each collection walks torch's objects, and a child copies their pages.


def run_all(
    sessions: Sequence[Session],
    cases: Sequence[C],
    run: Callable[[Sequence[Session], C], T],
) -> Iterator[T]:
    """`run` of each case, in order. Only what it returns has to be pickled."""
    import_engine()
    if (num_processes := min(len(cases), len(os.sched_getaffinity(0)))) <= 1:
        yield from (run(sessions, case) for case in cases)
        return
    context, inherited = multiprocessing.get_context("fork"), lambda i: run(sessions, cases[i])
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(num_processes, context, _adopt, (inherited,)) as pool:
        try:
            yield from pool.map(_run, range(len(cases)))
        except BrokenProcessPool:
            raise UserError(
                "A simulation was killed, most likely for want of memory. Try a smaller load."
            ) from None
        except BaseException:  # Leaving the pool would wait for the runs that have begun.
            for child in set(multiprocessing.active_children()) - others:
                child.terminate()
            raise


_task: Callable[[int], Any]


def _adopt(task: Callable[[int], Any]) -> None:
    global _task
    _task = task
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _run(index: int) -> Any:
    return _task(index)
