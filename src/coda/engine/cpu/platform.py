"""vLLM's CPU platform, without the compiled operators that only its CPU build has."""

import os
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from vllm.platforms.cpu import CpuPlatform

from coda.engine.compat import speculation

if TYPE_CHECKING:
    from vllm.config import VllmConfig

DEFAULT_KV_BYTES = 2 << 30


class CodaCpuPlatform(CpuPlatform):
    simple_compile_backend = "eager"  # Inductor would need a C++ compiler at the first request.

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """`--dtype auto` takes the checkpoint's type if it is listed, otherwise the first.

        Without hardware support PyTorch multiplies 16-bit matrices many times slower.
        """
        return [torch.float32]

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, **_: Any
    ) -> str:
        layer = attn_selector_config
        if layer.use_mla or layer.use_sparse or layer.use_mm_prefix:
            raise NotImplementedError("This model's kind of attention needs a GPU.")
        return "coda.engine.attention.cpu.CpuAttentionBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode

        parallel = vllm_config.parallel_config
        if parallel.world_size > parallel.tensor_parallel_size:
            raise ValueError("Pipeline and context parallelism need GPUs.")
        if parallel.world_size > 1:  # vLLM would want a NUMA node for each rank.
            os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
            cores = len(os.sched_getaffinity(0))
            os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // parallel.world_size)))
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "coda.engine.cpu.worker.CodaCpuWorker"

        if vllm_config.speculative_config:
            speculation.allow_suffix_on_the_cpu()

        # The parent demands Triton on x86, which its standalone runner never calls, and moves the
        # model to a process of its own, only to bind threads there.
        executor = parallel.distributed_executor_backend
        start_method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        with patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend = executor
        # The parent also insists on spawning, so that child processes load the libraries that it
        # names in LD_PRELOAD. Only its compiled operators need those.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        cache = vllm_config.cache_config
        if cache.kv_cache_memory_bytes is None:  # vLLM would take 90% of the machine.
            cache.kv_cache_memory_bytes = DEFAULT_KV_BYTES
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
