"""Makes some running requests give way to the others in vLLM's next step."""

from collections.abc import Collection, Iterable

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request


def put_last(scheduler: Scheduler, requests: Collection[Request]) -> None:
    """Relies on vLLM spending its token budget in the order of `running`, and on it preempting
    from the end of that list when a decoding request needs a block.
    """
    scheduler.running.sort(key=requests.__contains__)


def leave_out(scheduler: Scheduler, requests: Iterable[Request]) -> None:
    """They keep their blocks. Relies on `schedule` advancing `current_step` by one, and then
    passing over a running request whose `next_decode_eligible_step` is later, prefills included.
    """
    for request in requests:
        request.next_decode_eligible_step = max(
            request.next_decode_eligible_step, scheduler.current_step + 2
        )
