"""Supplies what vLLM calls and PyTorch 2.11 lacks. A pack registers it as a plugin of vLLM's."""

STAND_IN = "Where PyTorch lacks accelerator.empty_host_cache, its CUDA equivalent is called."


def install() -> None:
    import torch

    if not hasattr(torch.accelerator, "empty_host_cache"):  # A GPU engine calls it to shut down.
        torch.accelerator.empty_host_cache = torch._C._host_emptyCache
