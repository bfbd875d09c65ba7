"""vLLM's CUDA worker, for `--worker-cls`: the same, with attention divided as the plan says."""

from typing import Any

from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.utils.flashinfer import has_flashinfer
from vllm.v1.worker.gpu_worker import Worker

from coda.engine.attention import gpu
from coda.engine.attention.selection import leading_layer
from coda.engine.config import requested_graph_mode
from coda.engine.log import logger
from coda.engine.start.environment import put_scripts_on_path


class GpuWorker(Worker):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        put_scripts_on_path()  # A plain `vllm serve` has not come through the `coda` command.
        has_flashinfer.cache_clear()
        requested_graph_mode(vllm_config)  # Remembered before vLLM narrows it.
        gpu.install(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        config = self.vllm_config
        layers = get_layers_from_vllm_config(config, Attention)
        if any(isinstance(layer.impl, gpu.DividingImpl) for layer in layers.values()):
            gpu.keep_piecewise_graphs(config)
        elif self.rank == 0 and (name := leading_layer(config)):
            note = gpu.why_undivided(config, layers[name].attn_backend)
            if note:
                logger.info(note)
