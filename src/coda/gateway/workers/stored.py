"""Which worker holds each stored response of the Responses API, and whose it is."""

from collections import OrderedDict
from typing import NamedTuple

from coda.gateway.request.protocols import ApiError
from coda.gateway.workers.worker import Worker


class Stored(NamedTuple):
    worker: Worker
    epoch: int
    session: str | None
    size: int


class StoredResponses:
    def __init__(self, capacity: int) -> None:
        self._entries: OrderedDict[tuple[str, str], Stored] = OrderedDict()
        self._capacity = capacity

    def add(self, user: str, response_id: str, stored: Stored) -> None:
        self._entries[user, response_id] = stored
        if len(self._entries) > self._capacity:
            self._entries.popitem(last=False)

    def find(self, user: str, response_id: str) -> Stored:
        """Another user's response gets the same 404 as one that does not exist."""
        stored = self._entries.get((user, response_id))
        if stored is None:
            cause = "No response with this id is known"
        elif stored.epoch != stored.worker.epoch or not stored.worker.available:
            cause = "The worker that held this response is out of service or has restarted"
        else:
            return stored
        raise ApiError(
            404,
            f"{cause}. Send the whole conversation instead of previous_response_id.",
            code="previous_response_not_found",
        )
