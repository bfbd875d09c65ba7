"""vLLM's CUDA worker, for `--worker-cls`: the same, with attention divided as the plan says."""

from typing import Any

from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.worker.gpu_worker import Worker

from coda.engine.attention.gpu import DividingImpl, install
from coda.engine.log import logger


class GpuWorker(Worker):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        self._divides = install(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        layers = get_layers_from_vllm_config(self.vllm_config, Attention).values()
        if self._divides and not any(isinstance(layer.impl, DividingImpl) for layer in layers):
            logger.warning(
                "Attention stays vLLM's own: Coda divides only FLASH_ATTN and TRITON_ATTN."
            )
