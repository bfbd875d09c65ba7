"""Changes a serving worker's preset, and says what is in force."""

from dataclasses import replace
from typing import TYPE_CHECKING

from vllm.v1.core.sched.request_queue import SchedulingPolicy

from coda import wire
from coda.engine.attention.report import AttentionReport
from coda.engine.compat import versions
from coda.engine.log import logger
from coda.settings import Admission, Attention, Policy, Reclaim, preset

if TYPE_CHECKING:
    from coda.engine.scheduler import CodaScheduler

SWITCHED = ("admission", "prefill_cost", "bound_step", "pause", "fair_users", "reclaim", "prefetch")
"""Numbers stay as the worker's flags gave them, and attention is built into its CUDA graphs."""


def switch(scheduler: "CodaScheduler", name: str | None, observe: bool | None) -> bool:
    """False if the worker has stepped aside. Its first preset comes back with its overrides."""
    if not scheduler.guard.is_sound:
        return False
    name = name or scheduler.preset_name
    observe = scheduler.guard.is_observing if observe is None else observe
    if (name, observe) != (scheduler.preset_name, scheduler.guard.is_observing):
        policy = scheduler.settings.policy
        if name != scheduler.settings.preset:
            policy = replace(policy, **{field: getattr(preset(name), field) for field in SWITCHED})
        scheduler.preset_name = name
        scheduler.follow(policy, observe=observe)
        logger.info("Switched to preset %s, %s.", name, mode(scheduler))
    return scheduler.guard.is_sound


def mode(scheduler: "CodaScheduler") -> str:
    if not scheduler.guard.is_sound:
        return wire.STEPPED_ASIDE
    return wire.OBSERVING if scheduler.guard.is_observing else wire.ACTIVE


def status(scheduler: "CodaScheduler", attention: AttentionReport | None = None) -> wire.Status:
    attention = attention or AttentionReport()
    is_active, tiers = mode(scheduler) == wire.ACTIVE, scheduler.tiers
    policy = scheduler.preset if is_active else Policy()
    admission = policy.admission if scheduler.gate else Admission.FIFO
    if admission is Admission.FIFO and scheduler.cache_aware_window:
        admission = Admission.CACHE_AWARE
    names = "none" if tiers is None else "dram, disk" if tiers.disk else "dram"
    parts = {
        "policies": scheduler.guard.is_sound,
        "attention": attention.is_sound,
        "waits": scheduler.waits_guard.is_sound,
    }
    return wire.Status(
        coda_version=versions.coda(),
        preset=scheduler.preset_name,
        mode=mode(scheduler),
        mechanisms={
            "admission": admission.value,
            "pause": "on" if scheduler.pauser else "off",
            "reclaim": (policy.reclaim if scheduler.reclaim else Reclaim.LRU).value,
            "prefetch": "on" if policy.prefetch and tiers and scheduler.frontier else "off",
            "attention": attention.plan.value,
            "tiers": f"{names} (not read)" if tiers and scheduler.guard.is_observing else names,
            "layout": scheduler.layout.description if scheduler.layout else "unknown",
        },
        failed=[part for part, is_sound in parts.items() if not is_sound],
        notes=[*_notes(scheduler, is_active), *attention.notes],
        observed=dict(scheduler.guard.observed),
    )


def _notes(scheduler: "CodaScheduler", is_active: bool) -> list[str]:
    notes, settings, name = [], scheduler.settings, scheduler.preset_name
    if scheduler.layout and scheduler.layout.obstacle:
        notes.append(f"{scheduler.layout.obstacle}, so admission is vLLM's own.")
    if scheduler.gate and scheduler.policy is SchedulingPolicy.PRIORITY:
        notes.append("Admission orders only among the requests of the highest priority.")
    is_as_started = is_active and name == settings.preset and not settings.observe
    wanted = preset(name).attention if is_active else Attention.WHOLE
    if not is_as_started and wanted is not settings.policy.attention:
        notes.append(f"Attention stays {settings.policy.attention} until the worker restarts.")
    return notes
