"""Whether Coda's policies may act: not after one has failed, and not while they only observe."""

from collections import Counter
from collections.abc import Callable
from types import TracebackType

from coda.engine.log import logger

_POLICY_FAILED = "A policy failed; serving on with vLLM's own order."


class Guard:
    """Swallows exceptions in its `with` blocks, and logs the first. That lasts until a restart:
    what the failed code left behind cannot be trusted.
    """

    def __init__(
        self, message: str = _POLICY_FAILED, on_failure: Callable[[], None] = lambda: None
    ) -> None:
        self.is_sound = True
        self.is_observing = False
        self.observed: Counter[str] = Counter()
        self._message, self._on_failure = message, on_failure

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        if self.is_sound:
            logger.error(self._message, exc_info=error)
            self.is_sound = False
            self._on_failure()
        return True
