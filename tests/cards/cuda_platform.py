"""Importing this makes vLLM take its real CUDA platform, over a mocked driver.

vLLM settles its platform once, so this must come before any other import of it.
"""

import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace

import torch

from tests.cards.cards import CARDS

card, driver = CARDS["A100-80"], "580.95.05"

# These libraries link against the driver. Nothing here launches a kernel of theirs.
for name in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"):
    sys.modules[f"vllm.{name}"] = ModuleType(name)
for name in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
    setattr(torch.ops._C, f"cutlass_{name}", lambda capability: capability >= 90)

NVML = {
    "nvmlInit": lambda: None,
    "nvmlShutdown": lambda: None,
    "nvmlSystemGetDriverVersion": lambda: driver,
    "nvmlDeviceGetCount": lambda: 8,
    "nvmlDeviceGetHandleByIndex": lambda index: index,
    "nvmlDeviceGetName": lambda _: card.name,
    "nvmlDeviceGetCudaComputeCapability": lambda _: card.capability,
    "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(total=card.mebibytes << 20),
}
vars(import_module("vllm.third_party.pynvml")).update(NVML)


def properties(device):
    """In place of `torch.cuda.get_device_properties`."""
    return SimpleNamespace(name=card.name, uuid="0abc", multi_processor_count=108)


def use(name):
    """Swap the card, and make vLLM forget what it has concluded from the last one."""
    global card
    from vllm.platforms import current_platform
    from vllm.v1.attention import selector

    card = CARDS[name]
    type(current_platform).device_count = classmethod(lambda _: 8)
    current_platform.get_device_capability.cache_clear()
    selector._cached_get_attn_backend.cache_clear()
