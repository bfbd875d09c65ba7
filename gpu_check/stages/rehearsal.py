"""Goes as far towards a start on an H100 as a host without one can, to find import errors early.

The driver is a stub and NVML is mocked. vLLM's CUDA platform, its compiled libraries, the engine's
configuration and the models' layers are the real ones. Nothing is computed.
"""

import ctypes
import os
import subprocess
from copy import copy
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

from gpu_check.stage_run import StageRun
from gpu_check.stages import models

DRIVER_SYMBOLS = ("cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled")
"""All that vLLM's libraries need of the driver in order to load."""
OPERATORS = {
    "vllm._C_stable_libtorch": ("_C:rms_norm", "_C_cache_ops:swap_blocks_batch"),
    "vllm.vllm_flash_attn._vllm_fa2_C": ("_vllm_fa2_C:varlen_fwd",),
    "vllm.vllm_flash_attn._vllm_fa3_C": ("_vllm_fa3_C:fwd",),
}
MODULES = (
    "vllm.entrypoints.cli.main",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.v1.kv_offload.cpu.gpu_worker",
    "vllm.compilation.backends",
    "vllm.distributed.device_communicators.cuda_communicator",
    "vllm.distributed.elastic_ep.elastic_execute",
    "vllm.distributed.localization",
    "vllm.model_executor.kernels.linear.cute_dsl.ll_bf16",
    "vllm.model_executor.kernels.linear.cute_dsl.skinny_gemm",
    "vllm.model_executor.kernels.linear.cute_dsl.skinny_gemm_plans",
    "vllm.model_executor.warmup.step5_dsa_warmup",
    "coda.engine.scheduler",
    "coda.engine.audit.__main__",
    "gpu_check.stages.probe",
)
"""vLLM imports most of these only in the middle of a start on a GPU."""


def imports(run: StageRun) -> None:
    with TemporaryDirectory(dir=run.work) as scratch:
        on_card = copy(run)
        on_card.has_gpu, on_card.work = True, Path(scratch)
        _mock_card(on_card.work)
        import torch

        for library, operators in OPERATORS.items():
            import_module(library)
            names = (operator.split(":") for operator in operators)
            is_whole = all(hasattr(getattr(torch.ops, space), name) for space, name in names)
            run.add(library, is_whole, f"It loads beside torch {torch.__version__}.")
        for module in MODULES:
            import_module(module)
        worker = resolve_name("coda.plugin:Worker").__base__.__name__
        run.add("the GPU's modules", worker == "GpuWorker", f"The worker is {worker}.")
        for kind in ("full", "hybrid"):
            _build(on_card, kind)
        run.add("empty_host_cache", hasattr(torch.accelerator, "empty_host_cache"))


def _mock_card(folder: Path) -> None:
    source, library = folder / "driver.c", folder / "libcuda.so.1"
    source.write_text("".join(f"int {name}() {{ return 100; }}\n" for name in DRIVER_SYMBOLS))
    compiler = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run([*compiler, source, "-o", library], check=True)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then keeps Triton although it has no driver.

    import torch
    from vllm.third_party import pynvml

    ctypes.CDLL(str(library))
    card = SimpleNamespace(total=80 << 30, total_memory=80 << 30, major=9, minor=0, name="H100")
    card.multi_processor_count, card.is_integrated = 132, False
    for owner, name, value in (
        (pynvml, "nvmlInit", None),
        (pynvml, "nvmlShutdown", None),
        (pynvml, "nvmlDeviceGetCount", 1),
        (pynvml, "nvmlDeviceGetHandleByIndex", 0),
        (pynvml, "nvmlDeviceGetName", "NVIDIA H100 80GB HBM3"),
        (pynvml, "nvmlDeviceGetMemoryInfo", card),
        (pynvml, "nvmlDeviceGetCudaComputeCapability", (9, 0)),
        (torch.cuda, "get_device_capability", (9, 0)),
        (torch.cuda, "Stream", None),
        (torch.cuda, "Event", None),
        (torch.cuda, "current_device", "meta"),
        (torch.cuda, "get_device_properties", card),
    ):
        patch.object(owner, name, return_value=value).start()


def _build(run: StageRun, kind: str) -> None:
    """The engine's configuration from the check's own flags, and the model on the meta device."""
    import torch
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.torch_utils import set_default_torch_dtype

    from coda.engine.attention import gpu
    from coda.engine.start import additions, launch

    engine = models.Engine(run, kind)
    models.write_config(kind, engine.folder, has_gpu=True)
    os.environ.update(engine.environment())
    model, *flags = engine.flags()
    settings = additions.read_settings({"policy": {"attention": "balanced"}})
    args = launch.arguments(model, flags, settings, launch.TierSizes(None, engine.dram_bytes))
    config = EngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)
    graphs = config.compilation_config.cudagraph_mode
    is_as_served = config.scheduler_config.async_scheduling and graphs.has_full_cudagraphs()
    run.add(f"{kind}: configuration", is_as_served, f"Asynchronous, with {graphs.name} graphs.")

    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        with patch("torch.accelerator.set_device_index"):
            init_distributed_environment(1, 0, f"file://{run.work}/group", 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
        with torch.device("meta"):
            layers = initialize_model(config).modules()
        gpu.install(config, settings.policy.attention)
    found = {type(layer.impl).__name__ for layer in layers if isinstance(layer, Attention)}
    run.add(f"{kind}: layers", found == {"DividingFlashAttentionImpl"}, f"Attention is {found}.")
