"""Lets NIXL's progress thread sleep. As vLLM starts it, it spins on a whole core for ever.

The thread waits for traffic with a timeout, `pthrDelay`, which NIXL's Python class sets to zero.
Relies on that class passing its configuration to `nixlAgent`, by that name in its bindings.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

TIMEOUT_US = 10_000
"""Traffic wakes the thread at once. This is only for transports that must be polled."""


@contextmanager
def sleeping_when_idle() -> Iterator[None]:
    """For the agents that are created inside the block."""
    bindings: Any = import_module("nixl._bindings")
    create = bindings.nixlAgent

    def create_with_timeout(name: str, config: Any) -> Any:
        config.pthrDelay = TIMEOUT_US
        return create(name, config)

    bindings.nixlAgent = create_with_timeout
    try:
        yield
    finally:
        bindings.nixlAgent = create
