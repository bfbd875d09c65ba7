"""The events in a scheduler that Coda's mechanisms can follow."""

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request


class Mechanism:
    """A part of Coda that a worker can do without. It overrides the events that it needs."""

    def on_arrival(self, request: Request) -> None:
        """The request has just joined vLLM's queue."""

    def before_step(self) -> None:
        """vLLM is about to schedule a step."""

    def after_step(self, output: SchedulerOutput) -> None:
        """vLLM has scheduled the step, and the model has not run it yet."""

    def on_preemption(self, request: Request) -> None:
        """The request still holds its blocks, and is about to wait again."""

    def on_finish(self, request: Request) -> None:
        """The request has ended or was aborted, and still holds its blocks."""
