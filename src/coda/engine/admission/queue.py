"""Applies a gate's choice to vLLM's waiting queue, under either of its scheduling policies."""

from collections.abc import Collection
from itertools import takewhile

from vllm.v1.core.sched.request_queue import RequestQueue
from vllm.v1.request import Request


def top_priority(queue: RequestQueue) -> Collection[Request]:
    """Coda orders only among equals: a lower priority never passes a higher one."""
    priority = queue.peek_request().priority
    return list(takewhile(lambda request: request.priority == priority, queue))


class Chosen:
    """A priority queue, seen with one request at its head: its heap cannot be reordered.

    Relies on vLLM only peeking at the queue from `_next_waiting_queue`, and popping it once.
    """

    def __init__(self, queue: RequestQueue, request: Request) -> None:
        self._queue, self._request = queue, request

    def peek_request(self) -> Request:
        return self._request

    def pop_request(self) -> Request:
        self._queue.remove_request(self._request)
        return self._request
