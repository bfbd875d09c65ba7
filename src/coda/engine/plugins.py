"""The entry points that vLLM loads wherever Coda is installed. They must stay cheap and inert."""

from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from pathlib import Path

CPU_PLUGIN = "coda_cpu"
NVIDIA_DEVICE = Path("/dev/nvidiactl")


def cpu_platform() -> str | None:
    """Name our CPU platform, unless vLLM or another plugin has one that works here."""
    if NVIDIA_DEVICE.exists():  # With a broken driver vLLM must fail, not serve on the CPU.
        return None
    for detect in _other_detectors():
        try:
            if detect() is not None:
                return None
        except Exception:  # vLLM, too, takes a detector's failure to mean "not here".
            continue
    return "coda.engine.cpu.platform.CodaCpuPlatform"


def _other_detectors() -> Iterator[Callable[[], str | None]]:
    from vllm import envs
    from vllm.platforms import builtin_platform_plugins

    yield from builtin_platform_plugins.values()
    allowed = envs.VLLM_PLUGINS
    for entry in entry_points(group="vllm.platform_plugins"):
        if entry.name != CPU_PLUGIN and (allowed is None or entry.name in allowed):
            yield lambda entry=entry: entry.load()()  # type: ignore[misc]
