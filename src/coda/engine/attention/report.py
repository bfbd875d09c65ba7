"""What attention really does in a worker, and what has failed in the model's process."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from coda.settings import Attention

REFRESH_S = 10
_NOT_OUR_WORKER = "Attention is vLLM's own, because the worker's class is not Coda's."


@dataclass(frozen=True, slots=True)
class AttentionReport:
    plan: Attention = Attention.WHOLE
    """The plan that runs. Never `auto`, and `whole` wherever vLLM's own backend is in use."""
    notes: list[str] = field(default_factory=list)
    """Why that is not the plan that was asked for."""
    steps: dict[str, int] = field(default_factory=dict)
    is_sound: bool = True
    is_drafter_sound: bool = True
    """False once the CPU's drafter has raised an exception."""


class AttentionReports:
    """Fetches the report from the processes that run the model, on behalf of an `EngineCore`."""

    def __init__(self, core: Any) -> None:
        self._core, self._latest = core, AttentionReport()
        self._pending: Future[list[AttentionReport]] | None = None
        self._refresh_at = time.monotonic() + REFRESH_S

    @property
    def known(self) -> AttentionReport:
        """Asks the model's processes at most once every `REFRESH_S`, so snapshots stay cheap."""
        if time.monotonic() >= self._refresh_at:
            self._refresh_at = time.monotonic() + REFRESH_S
            return self.latest()
        return self._latest

    def current(self) -> AttentionReport:
        """Waits for the steps in flight, since a rank answers its calls in order."""
        self._pending = None
        self._keep(self._core.model_executor.collective_rpc(report))
        return self._latest

    def latest(self) -> AttentionReport:
        """Never waits for a step, so a busy worker with several ranks lags by one call.

        Relies on the executor collecting this call's answer on the way to a later step's.
        """
        if not self._core.batch_queue:
            return self.current()
        if self._pending is not None and self._pending.done():
            self._keep(self._pending.result())
            self._pending = None
        if self._pending is None:
            self._pending = self._core.model_executor.collective_rpc(report, non_block=True)
        if self._pending.done():  # The model runs in this process.
            self._keep(self._pending.result())
        return self._latest

    def _keep(self, by_rank: list[AttentionReport]) -> None:
        self._latest = min(by_rank, key=lambda each: (each.is_sound, each.is_drafter_sound))


def report(worker: Any) -> AttentionReport:
    """Runs in the model's process, and reads the plan off the backend that vLLM has built.

    It must not raise: vLLM would take the other ranks' answers for those of the next step.
    """
    from coda.engine.attention import planner
    from coda.engine.config import worker_settings

    plan, note, is_sound = Attention.WHOLE, "", planner.guard.is_sound
    try:
        group = leading_group(worker)
        if active := group and getattr(group.get_metadata_builder(), "planner", None):
            plan, note = active.plan if is_sound else plan, active.fallback
        elif group and worker_settings(worker.vllm_config).policy.attention != Attention.WHOLE:
            note = getattr(worker, "why_attention_is_stock", _NOT_OUR_WORKER)
    except Exception as error:
        note = f"Coda cannot read this worker's attention backend: {error!r}"
    is_drafter_sound = getattr(worker.model_runner, "is_drafter_sound", True)
    notes = [note] if note else []
    return AttentionReport(plan, notes, planner.steps_by_plan(), is_sound, is_drafter_sound)


def leading_group(worker: Any) -> Any:
    """The `AttentionGroup` that holds the `leading_layer`, or else the first one."""
    from coda.engine.attention.selection import leading_layer

    name = leading_layer(worker.vllm_config)
    groups = list(chain.from_iterable(worker.model_runner.attn_groups))
    return min(groups, key=lambda group: name not in group.layer_names, default=None)
