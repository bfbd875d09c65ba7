"""Makes vLLM take its real CUDA platform for a GPU that is not there, so that it can build a model.

vLLM settles its platform once, so `install` must precede any other import of it, in a process that
does nothing else. Every tensor lands on torch's meta device, which holds shapes and no data. No
kernel can run. The simulator refuses any vLLM but the tested one, so none of this has a fallback.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module, metadata
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

from coda.costs.gpu import Gpu


class _Inert:
    """In place of a CUDA stream or event. It is a class, because annotations name those."""

    def __init__(self, *_: object, **__: object) -> None:
        pass


def install(gpu: Gpu) -> None:
    # vLLM keeps Triton without a driver if no device is visible, and a real GPU stays untouched.
    os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_PLUGINS="", VLLM_HAS_FLASHINFER_CUBIN="1")
    import torch

    # vLLM's compiled libraries link against the driver, so empty modules take their places.
    for file in metadata.files("vllm") or ():
        name = ".".join((*file.parent.parts, file.name.partition(".")[0]))
        if file.match("_*_C*.so") or file.match("vllm/_C*.so"):
            sys.modules[name] = ModuleType(name)
    major, minor = divmod(round(10 * gpu.compute_capability), 10)
    name = "NVIDIA A100" if (major, minor) == (8, 0) else f"NVIDIA {gpu.name.upper()}"
    card = SimpleNamespace(name=name, major=major, minor=minor, is_integrated=False)
    card.total = card.total_memory = gpu.memory_bytes
    card.multi_processor_count = gpu.multiprocessors
    _answer(
        torch.cuda,
        get_device_capability=(major, minor),
        get_device_properties=card,
        get_device_name=name,
        current_stream=MagicMock(),
    )
    _answer(
        torch.ops._C,
        cutlass_scaled_mm_supports_fp8=gpu.has_fp8,
        cutlass_scaled_mm_supports_block_fp8=major >= 9,
        cutlass_scaled_mm_supports_fp4=gpu.has_fp4,
        cutlass_group_gemm_supported=major in (9, 10),
    )
    _answer(
        import_module("vllm.third_party.pynvml"),
        nvmlInit=None,
        nvmlShutdown=None,
        nvmlDeviceGetCount=8,
        nvmlDeviceGetHandleByIndex=0,
        nvmlDeviceGetName=name,
        nvmlDeviceGetCudaComputeCapability=(major, minor),
        nvmlDeviceGetMemoryInfo=card,
    )
    _answer(type(import_module("vllm.platforms").current_platform), device_count=1 << 10)
    # The registry would import each model in yet another process, which has no stand-in GPU.
    vars(import_module("vllm.model_executor.models.registry"))["_run_in_subprocess"] = lambda f: f()
    import_module("vllm._custom_ops")  # It registers shapes for the operators that it finds.


def _answer(owner: Any, **answers: object) -> None:
    def constant(answer: object) -> Callable[..., object]:
        return lambda *_, **__: answer

    for name, answer in answers.items():
        setattr(owner, name, constant(answer))


@contextmanager
def building(num_gpus: int) -> Iterator[None]:
    """Inside it, layers are those of the first of `num_gpus` tensor-parallel ranks."""
    import torch
    from vllm.distributed import parallel_state
    from vllm.v1.worker import workspace

    class OnMeta(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            def moved(value: object) -> object:
                is_device = isinstance(value, str | torch.device) and str(value).startswith("cuda")
                return "meta" if is_device else value

            kwargs = {name: moved(value) for name, value in (kwargs or {}).items()}
            if isinstance(kwargs.get("device"), int):
                kwargs["device"] = "meta"
            if func is torch.Tensor.cuda:
                return args[0]
            if func is torch.device:
                return func(*args, **kwargs)
            return func(*map(moved, args), **kwargs)

    def group(size: int) -> MagicMock:
        ends = {"is_first_rank": True, "is_last_rank": size == 1, "device_communicator": None}
        made = MagicMock(world_size=size, rank=0, rank_in_group=0, local_rank=0, **ends)
        made.device_group.size.return_value, made.device_group.rank.return_value = size, 0
        return made

    groups = {name: group(num_gpus) for name in ("_WORLD", "_TP", "_ETP", "_EP")}
    groups |= {name: group(1) for name in ("_PP", "_PP_SINGLE_STAGE", "_DP", "_DCP", "_PCP")}
    # Layers keep references to their compiled operators.
    namespace = type(torch.ops._C)
    find = namespace.__getattr__

    def find_or_invent(space: Any, name: str) -> Any:
        is_compiled = space.name in ("_C", "_moe_C", "_C_cache_ops") and not name.startswith("_")
        return MagicMock() if is_compiled else find(space, name)

    workspace.reset_workspace_manager()
    workspace.init_workspace_manager(torch.device("meta"))
    with (
        patch.multiple(parallel_state, **groups),
        patch("vllm.v1.attention.ops.shardq.direct_cp_enabled", return_value=False),
        patch.object(torch.accelerator, "current_device_index", lambda: 0),
        patch.object(torch.cuda, "current_device", lambda: 0),
        patch.object(namespace, "__getattr__", find_or_invent),
        patch.multiple(torch.cuda, Stream=_Inert, Event=_Inert),
        patch.multiple(torch, Stream=_Inert, Event=_Inert),
        torch.device("meta"),
        OnMeta(),
    ):
        yield
