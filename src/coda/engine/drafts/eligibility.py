"""The scheduler's part in speculation: each request's scope, and which requests get no drafts."""

from vllm.platforms import current_platform
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from coda.engine.compat.view import SchedulerView
from coda.engine.drafts.scopes import scope_of
from coda.settings import WorkerSettings


class Eligibility:
    """It is no `Mechanism`, because scopes must hold after a policy has failed, too."""

    def __init__(self, view: SchedulerView, settings: WorkerSettings) -> None:
        self._view, self._is_shared = view, settings.policy.drafts.share_drafts
        self._is_codas_choice = settings.drafter is not None
        # On a GPU, the token that a seed draws depends on the draft that it is tried against.
        self._drafts_disturb_seeds = not current_platform.is_cpu()

    def withhold(self, *, from_all: bool) -> None:
        """Before a step, take away the drafts that it must not verify.

        The user's own `--speculative-config` is left to work as it does in vLLM.
        """
        if self._is_codas_choice:
            for request in self._view.running:
                if request.spec_token_ids and (from_all or self._needs_plain_steps(request)):
                    request.spec_token_ids = []  # Requests may share the old list.

    def add_scopes(self, step: SchedulerOutput) -> None:
        """vLLM sends its workers neither the salt nor the user. It does send extra attributes."""
        for new in step.scheduled_new_reqs:
            request = self._view.requests[new.req_id]
            new.coda_scope = scope_of(
                request.cache_salt, request.session_id, is_shared=self._is_shared
            )

    def _needs_plain_steps(self, request: Request) -> bool:
        """A seeded request must give the same text each time. vLLM says of `logprob_token_ids`
        that its verification does not fully support them.
        """
        params = request.sampling_params
        is_seeded = params.seed is not None and params.temperature > 0
        return bool(params.logprob_token_ids or (is_seeded and self._drafts_disturb_seeds))
