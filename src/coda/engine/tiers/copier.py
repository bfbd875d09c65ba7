"""Runs a tier's copies on threads. The simulator has its own, on virtual time."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Protocol


class Batch(Protocol):
    @property
    def num_pending(self) -> int: ...

    @property
    def results(self) -> list[bool]:
        """By chunk, once none is pending."""

    def wait(self) -> None: ...


class Copier(Protocol):
    def copy(self, function: Callable[..., bool], chunks: list[tuple[Any, ...]]) -> Batch:
        """Call `function(*chunk)` for each."""

    def call(self, function: Callable[..., None], *args: Any) -> None:
        """Bookkeeping, in turn with the copies."""

    def drain(self) -> None: ...

    def shutdown(self) -> None: ...


class _Futures:
    def __init__(self, futures: list[Future[bool]]) -> None:
        self._futures, self._num_done = futures, 0

    @property
    def num_pending(self) -> int:
        while self._num_done < len(self._futures) and self._futures[self._num_done].done():
            self._num_done += 1
        return len(self._futures) - self._num_done

    @property
    def results(self) -> list[bool]:
        return [future.result() for future in self._futures]

    def wait(self) -> None:
        wait(self._futures)


class ThreadCopier:
    def __init__(self, num_threads: int) -> None:
        self._pool = ThreadPoolExecutor(num_threads, "coda-tier")

    def copy(self, function: Callable[..., bool], chunks: list[tuple[Any, ...]]) -> Batch:
        return _Futures([self._pool.submit(function, *chunk) for chunk in chunks])

    def call(self, function: Callable[..., None], *args: Any) -> None:
        self._pool.submit(function, *args)

    def drain(self) -> None:
        self._pool.submit(lambda: None).result()

    def shutdown(self) -> None:
        self._pool.shutdown(cancel_futures=True)
