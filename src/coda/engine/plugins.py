"""The entry points that vLLM loads wherever Coda is installed. They must stay cheap and inert."""

from importlib.metadata import entry_points


def cpu_platform() -> str | None:
    """Name our CPU platform, unless vLLM or another plugin has one that works here."""
    from vllm.platforms import builtin_platform_plugins

    others = (entry.load() for entry in entry_points(group="vllm.platform_plugins"))
    for detect in (*builtin_platform_plugins.values(), *others):
        try:
            if detect is not cpu_platform and detect() is not None:
                return None
        except Exception:  # vLLM, too, takes a detector's failure to mean "not here".
            continue
    return "coda.engine.cpu.platform.CodaCpuPlatform"
