"""Measures what each step gains from its drafts, and tells vLLM how many to draft next."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from coda.engine.compat.view import SchedulerView
from coda.engine.mechanism import Mechanism
from coda.policy.drafts import DraftSizer


class Sizing(Mechanism):
    """It chooses among the sizes in vLLM's schedule of drafts, which are those that have graphs.

    Without a schedule it only counts. The CPU engine has none: its drafter cuts each draft itself.
    """

    def __init__(
        self,
        view: SchedulerView,
        counts: Counter[str],
        left_out: Callable[[], Collection[Request]],
        *,
        may_choose: bool,
    ) -> None:
        """`left_out` gives the running requests that sit the coming step out."""
        self._view, self._counts, self._left_out = view, counts, left_out
        self._was_whole = True
        self._most = view.draft_schedule
        self.schedule: Sequence[int] | None = self._most
        """The number of drafts for the next step, by the number of requests in this one."""
        sizes = set(self._most[1:]) if may_choose and self._most else set()
        self._schedules = {size: [min(size, n) for n in self._most or ()] for size in sizes}
        self.sizer = DraftSizer(sizes) if len(sizes) > 1 else None
        self._last_output_ms = view.now_ms()

    def before_step(self) -> None:
        if not self.sizer:
            return
        left_out = set(self._left_out())
        if left_out or self._was_whole:
            self.choose([r.num_computed_tokens for r in self._view.running if r not in left_out])
        else:
            # The requests that now rejoin verify these drafts in their next step, which is another
            # full one. The sizer cannot time such lone steps, and drafts cost least in them.
            self.schedule = self._most
        self._was_whole = not left_out

    def choose(self, lengths: Sequence[int]) -> None:
        if self.sizer and self._most and lengths:
            self.schedule = self._schedules[self.sizer.choose(lengths, self._most[len(lengths)])]

    def on_output(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        if not step.total_num_scheduled_tokens:
            return
        requests, drafts = self._view.requests, step.scheduled_spec_decode_tokens
        sampled = dict(zip(output.req_ids, output.sampled_token_ids or (), strict=False))
        names = [name for name, tokens in sampled.items() if tokens and name in requests]
        # vLLM may pad a new request's only token to the others' length. That is no draft.
        new = {request.req_id for request in step.scheduled_new_reqs}
        verified = [0 if name in new else len(drafts.get(name, ())) for name in names]
        self.record(
            names,
            [requests[name].num_computed_tokens for name in names],
            verified,
            [len(sampled[name]) for name in names],
            only_decodes=step.total_num_scheduled_tokens == len(names) + sum(verified),
        )

    def record(
        self,
        names: Sequence[str],
        lengths: Sequence[int],
        verified: Sequence[int],
        gained: Sequence[int],
        *,
        only_decodes: bool,
    ) -> None:
        """A step has just ended. The sequences describe the requests that it gave tokens."""
        self._view.tokens_per_step.observe(gained, verified)
        self._counts["drafts_verified"] += sum(verified)
        self._counts["drafts_accepted"] += sum(gained) - len(gained)
        if sizer := self.sizer:
            for name, num_drafts, num_tokens in zip(names, verified, gained, strict=True):
                if num_drafts:
                    sizer.gains.observe(name, num_drafts, num_tokens)
            # While requests decode, one output follows the last by a step, with async steps too.
            now_ms, is_even = self._view.now_ms(), only_decodes and len(set(verified)) == 1
            sizer.observe(lengths, verified[0] if is_even else None, now_ms - self._last_output_ms)
            self._last_output_ms = now_ms

    def on_finish(self, request: Request) -> None:
        if self.sizer:
            self.sizer.gains.forget(request.request_id)
