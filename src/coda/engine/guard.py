"""A fault in one of Coda's policies must not stop the engine."""

from types import TracebackType

from coda.engine.log import logger


class Guard:
    """Swallows the first exception in its `with` blocks. Policies then step aside for good."""

    is_sound = True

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
            logger.error("A policy failed; serving on with vLLM's own order.", exc_info=error)
            self.is_sound = False
        return True
