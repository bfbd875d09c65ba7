"""Linear layers through oneDNN, whose time grows slowly with a step's first few tokens.

PyTorch's own product takes twice as long for two tokens as for one, and drafts would seldom pay.
"""

import torch
from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm as vllm_dispatch

MIN_WEIGHTS = 1 << 18
"""A smaller matrix is multiplied in less time than a call into oneDNN takes."""
USUAL_TOKENS = 8


def dispatch(layer: torch.nn.Module, remove_weight: bool) -> None:
    """In place of vLLM's function, which gives a loaded layer the product that it will use."""
    weight = layer.weight.data
    is_large = weight.ndim == 2 and weight.numel() >= MIN_WEIGHTS and not weight.is_meta
    if not (is_large and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()):
        vllm_dispatch(layer, remove_weight)
        return
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_TOKENS)
    product = torch.ops.mkldnn._linear_pointwise.default
    layer.cpu_linear = lambda x, _, bias: product(x, packed, bias, "none", [], "")
    if remove_weight:
        layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)
