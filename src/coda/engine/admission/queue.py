"""The waiting queue, in a form that admission can search and reorder at any length."""

from bisect import insort
from collections.abc import Callable, Iterable
from itertools import islice

from vllm.v1.core.sched.request_queue import FCFSRequestQueue, RequestQueue
from vllm.v1.request import Request

from coda.engine.compat.view import SchedulerView
from coda.policy.admission import FRONTIER


class WaitingQueue(FCFSRequestQueue):
    """Keeps the order of vLLM's own queues, and reports each request that enters or leaves.

    By priority it is kept sorted. vLLM's heap would be copied for each look past its head, and
    rebuilt for each request that is admitted out of turn.
    """

    def __init__(
        self,
        by_priority: bool,
        on_enter: Callable[[Request], None],
        on_leave: Callable[[Request], None],
    ) -> None:
        super().__init__()
        self._by_priority, self._on_enter, self._on_leave = by_priority, on_enter, on_leave

    def add_request(self, request: Request) -> None:
        self._insert(request, self.append)

    def prepend_request(self, request: Request) -> None:
        self._insert(request, self.appendleft)

    def prepend_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.prepend_request(request)

    def pop_request(self) -> Request:
        self._on_leave(request := self.popleft())
        return request

    def remove_request(self, request: Request) -> None:
        self.remove(request)
        self._on_leave(request)

    def remove_requests(self, requests: Iterable[Request]) -> None:
        for request in [*filter(set(requests).__contains__, self)]:
            self.remove_request(request)

    def _insert(self, request: Request, in_arrival_order: Callable[[Request], None]) -> None:
        if self._by_priority:
            insort(self, request)
        else:
            in_arrival_order(request)
        self._on_enter(request)


def reorderable_requests(view: SchedulerView) -> list[Request]:
    """The head of the queue, as far as admission may reorder it: a lower priority never passes a
    higher one. It is cut after `FRONTIER + 1` requests, which shows whether there are more.
    """
    head = list(islice(view.waiting, FRONTIER + 1))
    return [r for r in head if r.priority == head[0].priority] if view.by_priority else head


def with_head(queue: RequestQueue, request: Request, by_priority: bool) -> RequestQueue:
    """The queue from which vLLM will take `request` next."""
    if request is not queue.peek_request():
        if by_priority:
            return _Chosen(queue, request)
        queue.remove_request(request)
        queue.prepend_request(request)
    return queue


class _Chosen:
    """A priority queue, seen with one request at its head: its order must not change.

    Relies on vLLM only peeking at the queue from `_next_waiting_queue`, and popping it once.
    """

    def __init__(self, queue: RequestQueue, request: Request) -> None:
        self._queue, self._request = queue, request

    def peek_request(self) -> Request:
        return self._request

    def pop_request(self) -> Request:
        self._queue.remove_request(self._request)
        return self._request
