"""Fits the default model, tensor parallelism and the DRAM tier to this host's GPUs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from coda.engine.start import checkpoint, models, own_flags
from coda.errors import UserError
from coda.fleet import devices
from coda.fleet.devices import Share
from coda.settings import parse_size

MIN_DEFAULT_KV_BYTES = 5 << 30
"""About 54,000 tokens of the large default model. Claude Code needs a window of 41,000."""


def default_model(flags: Sequence[str], num_workers: int | None = None) -> str:
    """The large default, unless a worker's GPUs are known to leave it too little KV cache."""
    gpu_bytes = divide(models.GPU_DEFAULT, flags, num_workers)[0].gpu_bytes
    room = checkpoint.DEFAULTS[models.GPU_DEFAULT].kv_bytes(gpu_bytes, own_flags.read(flags))
    is_too_small = gpu_bytes and room < MIN_DEFAULT_KV_BYTES
    return models.SMALL_GPU_DEFAULT if is_too_small else models.GPU_DEFAULT


def divide(
    model: str,
    flags: Sequence[str],
    num_workers: int | None,
    say: Callable[[str], None] = lambda note: None,
) -> list[Share]:
    """Each worker's GPUs. `say` hears of GPUs left idle, and of a size that may not load."""
    own, gpus, flags = own_flags.read(flags), devices.gpus(), with_config_file(flags)
    loads_on = partial(
        checkpoint.read(model, own).loads_on,
        has_fp8=all(gpu.has_fp8 for gpu in gpus),
        is_expert_parallel=bool(own.get("enable_expert_parallel")) or "-ep" in flags,
    )
    shares = devices.divide_gpus(num_workers, gpus, flags, loads_on)
    asked, each = devices.parallel_sizes(flags)[0], len(shares[0].gpus)
    if asked and not loads_on(asked):
        say(
            f"vLLM may refuse --tensor-parallel-size {asked}: on these GPUs it splits a head or a "
            f"quantization block of {model}. Try a smaller size."
        )
    elif not asked and num_workers and len(gpus) // each >= 2 * num_workers:
        say(
            f"Each worker gets {each} of the {len(gpus)} GPUs, the most that {model} can be split "
            f"over here. --workers {len(gpus) // each} would use the rest."
        )
    return shares


def kv_bytes(model: str, flags: Sequence[str], share: Share | None = None) -> int:
    """An estimate of one worker's KV cache. Without a `share`, it is the host's only worker."""
    own = own_flags.read(flags)
    share = share or devices.divide_gpus(None, devices.gpus(), with_config_file(flags))[0]
    with suppress(KeyError, UserError):  # vLLM reports a value that is no size.
        return len(share.gpus) * parse_size(str(own["kv_cache_memory_bytes"]))
    return checkpoint.read(model, own).kv_bytes(share.gpu_bytes, own)


def with_config_file(flags: Sequence[str]) -> list[str]:
    """`flags`, preceded by the parallel sizes that vLLM's `--config` file gives."""
    own = own_flags.read(flags) if "--config" in flags else {}
    return [*(f"--{name}={own[name]}" for name in own if name.endswith("_parallel_size")), *flags]
