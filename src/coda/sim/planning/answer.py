"""What a plan holds. `coda plan --json` prints it, and docs/planning.md defines each key."""

from dataclasses import dataclass

from coda.bench.metrics import Result, Spread
from coda.sim.capacity import TARGET
from coda.sim.planning.prices import Cost
from coda.sim.planning.speeds import Speed
from coda.sim.planning.tau import Tau
from coda.traces.team import Team

PLAN_VERSION = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Option:
    label: str
    policy: str
    workers: int
    gpus: int
    dram_bytes: int
    """Each host's, as is the disk."""
    disk_bytes: int
    agents: int
    developers: int
    simulated_workers: int
    """The results are of so many of the workers, with their share of the agents."""
    result: Result
    """At that capacity; with one agent if it is 0."""
    runs: list[Result]
    """Empty if this option cannot differ from the plan's own, and so has its result."""
    changes_output: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Needed:
    """The answer to `--developers`."""

    developers: int
    agents: int
    """At their peak."""
    workers: int | None
    """None if even one agent misses the SLO, as is `gpus`."""
    gpus: int | None
    task_s: Spread


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    version: int = PLAN_VERSION
    simulated: bool = True
    setup: str
    target: float = TARGET
    developers: int
    agents: int
    gpus: int
    task_s: Spread
    speeds: list[Speed]
    team: Team | None
    needed: Needed | None
    cost: Cost | None
    policy: str
    tau_ms: float | None
    """Where the sweep found a better one than the policy's own."""
    policies: list[Option]
    parallelism: list[Option]
    upgrades: list[Option]
    tau_policy: str
    tau_sweep: list[Tau]
    notes: list[str]
    command: str = ""
