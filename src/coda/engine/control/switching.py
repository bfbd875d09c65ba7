"""Changes a serving worker's preset, and says what is in force."""

from coda import wire
from coda.engine.attention.report import AttentionReport
from coda.engine.compat import versions
from coda.engine.controller import Controller
from coda.engine.log import logger
from coda.engine.prompts import hashes
from coda.settings import Admission, Attention, Policy, Reclaim, Speculation, preset

SWITCHED = (
    *("admission", "prefill_cost", "bound_step", "pause", "fair_users", "classes"),
    *("reclaim", "prefetch", "speculation", "size_drafts"),
)
"""What a switch changes. Numbers keep their flags' values, and CUDA graphs fix the attention."""


def switch(controller: Controller, name: str | None, observe: bool | None) -> bool:
    """Returns False if the worker has stepped aside. Its first preset keeps its overrides."""
    if not controller.guard.is_sound:
        return False
    name = name or controller.preset_name
    observe = controller.guard.is_observing if observe is None else observe
    if (name, observe) != (controller.preset_name, controller.guard.is_observing):
        policy = controller.settings.policy
        if name != controller.settings.preset:
            policy = policy.override(**{key: preset(name).flat()[key] for key in SWITCHED})
        controller.preset_name = name
        controller.set_policy(policy, observe=observe)
        logger.info("Switched to preset %s, %s.", name, mode(controller))
    return controller.guard.is_sound


def mode(controller: Controller) -> str:
    if not controller.guard.is_sound:
        return wire.STEPPED_ASIDE
    return wire.OBSERVING if controller.guard.is_observing else wire.ACTIVE


def failed(controller: Controller, attention: AttentionReport | None) -> list[str]:
    """The parts that an exception has turned off."""
    parts = {
        "policies": controller.guard.is_sound,
        "attention": attention is None or attention.is_sound,
        "drafts": attention is None or attention.is_drafter_sound,
        "waits": controller.waits_guard.is_sound,
        "hashes": hashes.guard.is_sound,
    }
    return [part for part, is_sound in parts.items() if not is_sound]


def status(controller: Controller, attention: AttentionReport | None = None) -> wire.Status:
    attention = attention or AttentionReport()
    is_active, tiers = mode(controller) == wire.ACTIVE, controller.tiers
    policy = controller.policy if is_active else Policy()
    admission = policy.admission if controller.gate else Admission.FIFO
    if admission is Admission.FIFO and controller.cache_aware[0]:
        admission = Admission.CACHE_AWARE
    names = "none" if tiers is None else "dram, disk" if tiers.disk else "dram"
    names += ", remote" if controller.fetcher else ""
    return wire.Status(
        coda_version=versions.coda(),
        preset=controller.preset_name,
        mode=mode(controller),
        mechanisms={
            "admission": admission.value,
            "pause": "on" if controller.pauser else "off",
            "classes": "on" if controller.classes else "off",
            "reclaim": (
                controller.eviction.reclaim if controller.eviction and is_active else Reclaim.LRU
            ).value,
            "prefetch": "on" if controller.prefetch else "off",
            "attention": attention.plan.value,
            "drafts": _drafts(controller) if attention.is_drafter_sound else "off",
            "tiers": f"{names} (not read)" if tiers and controller.guard.is_observing else names,
            "layout": controller.layout.description if controller.layout else "unknown",
        },
        failed=failed(controller, attention),
        off=list(controller.without),
        notes=[*_notes(controller, is_active), *attention.notes],
        observed=dict(controller.guard.observed),
    )


def _drafts(controller: Controller) -> str:
    drafter = controller.view.config.speculative_config
    if drafter is None or controller.withholds_drafts:
        return "off"
    return f"{drafter.method}, up to {drafter.num_speculative_tokens} a step"


def _notes(controller: Controller, is_active: bool) -> list[str]:
    notes, settings, name = [], controller.settings, controller.preset_name
    if controller.layout and controller.layout.obstacle:
        notes.append(f"{controller.layout.obstacle}, so admission is vLLM's own.")
    if controller.gate and controller.view.by_priority:
        notes.append("Admission orders only among the requests of the highest priority.")
    is_as_started = is_active and name == settings.preset and not settings.observe
    wanted = preset(name).attention if is_active else Attention.WHOLE
    if not is_as_started and wanted is not settings.policy.attention:
        notes.append(f"Attention stays {settings.policy.attention} until the worker restarts.")
    started_without = settings.observe or settings.policy.speculation is Speculation.OFF
    wants_drafts = is_active and controller.policy.speculation is not Speculation.OFF
    if wants_drafts and started_without and _drafts(controller) == "off":
        notes.append("Speculation stays off until the worker restarts.")
    return notes
