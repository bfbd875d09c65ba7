"""vLLM's CUDA worker, for `--worker-cls`: the same, with attention divided as the plan says."""

import pickle
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import triton
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention import Attention
from vllm.utils.flashinfer import has_flashinfer
from vllm.utils.import_utils import import_pynvml
from vllm.v1.attention.backend import max_decode_query_len
from vllm.v1.worker.gpu_worker import Worker

from coda.engine.attention import gpu, trial, verdict
from coda.engine.attention.coverage import obstacle
from coda.engine.attention.selection import chosen_plan, leading_layer, missing_profile
from coda.engine.attention.verdict import Outcome, Verdict
from coda.engine.config import requested_graph_mode, worker_settings
from coda.engine.log import logger
from coda.engine.start.environment import put_scripts_on_path
from coda.settings import Attention as Plan


class GpuWorker(Worker):
    why_attention_is_stock = ""
    """A note for the user, unless `whole` was asked for or Coda's attention is in use."""
    doubts_kernel = False
    """Whether the kernel was checked and its output was not found right."""

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        put_scripts_on_path()  # A plain `vllm serve` has not come through the `coda` command.
        has_flashinfer.cache_clear()
        requested_graph_mode(vllm_config)  # Remembered before vLLM narrows it.
        self._asked = worker_settings(vllm_config).policy.attention
        self._starting = ExitStack()
        self._pickled_config: bytes | Exception
        try:
            self._pickled_config = cloudpickle.dumps(vllm_config)
        except Exception as error:  # It holds objects of models and plugins. Only a check needs it.
            self._pickled_config = error
        super().__init__(vllm_config, *args, **kwargs)

    def init_device(self) -> None:
        with verdict.without_checks(verdict.HOST):
            super().init_device()

    def determine_available_memory(self) -> int:
        """By now the layers and the block size are settled, and nothing is compiled or captured."""
        card = str(torch.cuda.get_device_properties(self.device).uuid)
        self._install_plan(card)
        self._starting.enter_context(verdict.without_checks(card))
        return super().determine_available_memory()

    def compile_or_warm_up_model(self) -> Any:
        with self._starting:
            return super().compile_or_warm_up_model()

    def _install_plan(self, card: str) -> None:
        config, found, where = self.vllm_config, None, ""
        if self._asked == Plan.AUTO:
            if layers := gpu.layers_for(config, Plan.BALANCED):
                found, where = self._check_kernel(layers, card)
            if config.parallel_config.tensor_parallel_size > 1:
                found, where = _worst_of_ranks(found, where)
        self.doubts_kernel = bool(found and found.outcome in (Outcome.FAILED, Outcome.UNFINISHED))
        has_passed = found is not None and found.outcome == Outcome.PASSED
        plan = chosen_plan(config, may_balance=has_passed)
        is_installed, line = gpu.install(config, plan), ""
        if found and not has_passed:
            subject = "its check" if found.outcome == Outcome.UNFINISHED else "it"
            line = f"Coda's kernel stays off: {subject} {found.detail}.{where}"
        elif found and plan == Plan.BALANCED:
            line = f"Attention is Coda's balanced kernel. In its check it {found.detail}."
        if not is_installed and self._asked != Plan.WHOLE and (name := leading_layer(config)):
            backend = get_layers_from_vllm_config(config, Attention)[name].attn_backend
            why = line or _why_undivided(config, backend, self._asked)
            line = f"Attention is vLLM's own {backend.get_name()}. {why}"
            self.why_attention_is_stock = line
        if line and self.rank == 0:
            (logger.warning if self.doubts_kernel else logger.info)(line)

    def _check_kernel(self, layers: list[Attention], card: str) -> tuple[Verdict, str]:
        """The verdict, and a sentence on where to find more."""
        shapes = list(dict.fromkeys(map(trial.Shape.of, layers)))
        cache = self.vllm_config.cache_config

        def check(log: Path) -> Verdict:
            if isinstance(config := self._pickled_config, Exception):
                raise config
            torch.cuda.empty_cache()
            sizes = (cache.block_size, cache.kv_cache_layout)
            request = pickle.dumps(trial.Request(config, self.device, shapes, *sizes))
            return verdict.run_check(trial.COMMAND, request, log)

        try:
            facts = _facts(self.vllm_config, self.device, shapes)
            found, path = verdict.obtain(facts, card, check), verdict.path_for(facts)
        except Exception as error:  # Whatever it was, vLLM's own attention still serves.
            return Verdict(Outcome.UNFINISHED, f"could not run: {error!r}"), ""
        if found.outcome == Outcome.UNFINISHED:
            return found, f" See {path.with_suffix('.log')}. The next start checks again."
        return found, f" To check again, delete {path}."


def _facts(config: VllmConfig, device: torch.device, shapes: list[trial.Shape]) -> dict[str, str]:
    """All that a verdict depends on."""
    card, nvml = torch.cuda.get_device_properties(device), import_pynvml()
    nvml.nvmlInit()
    driver = nvml.nvmlSystemGetDriverVersion()
    nvml.nvmlShutdown()
    facts = {
        "card": f"{card.name}, {card.multi_processor_count} multiprocessors",
        "driver": driver,
        "layers": shapes,
        "block_size": config.cache_config.block_size,
        "layout": config.cache_config.kv_cache_layout,
        "max_model_len": config.model_config.max_model_len,
        "max_num_seqs": config.scheduler_config.max_num_seqs,
        "max_query_len": max_decode_query_len(config),
        "full_graphs": requested_graph_mode(config).has_full_cudagraphs(),
        "flash_attn_version": config.attention_config.flash_attn_version,
        "source": verdict.source_digest(),
        "vllm": version("vllm"),
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    return {name: str(value) for name, value in facts.items()}


def _worst_of_ranks(found: Verdict | None, where: str) -> tuple[Verdict | None, str]:
    """The ranks of a layer must agree, or they might capture different CUDA graphs."""
    group = get_tp_group()
    everyone: list[Any] = [None] * group.world_size
    torch.distributed.all_gather_object(everyone, (found, where), group=group.cpu_group)
    return max(everyone, key=lambda each: list(Outcome).index(each[0].outcome) if each[0] else 0)


def _why_undivided(config: VllmConfig, backend: Any, asked: Plan) -> str:
    wanted = Plan.COHORTS if asked == Plan.COHORTS else Plan.BALANCED
    if found := obstacle(config, wanted):
        return f"Coda does not divide steps with {found}."
    if backend.get_name() not in gpu.BACKENDS:
        return f"Coda extends only {' and '.join(gpu.BACKENDS)}. See --attention-backend."
    if not gpu.layers_for(config, wanted):
        return f"The {wanted} plan covers none of this model's layers."
    return missing_profile(config) or "The profile shows no faster plan."
