"""The start-up check's own process: the GPU kernel against vLLM's backend, on a model's shapes.

Both run as they would serve: through vLLM's layer and metadata builder, and in CUDA graphs that
were captured with other lengths. `verdict.run_check` starts it and reads its reports.
"""

import copy
import pickle
import signal
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import max_decode_query_len
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from coda.engine.attention import gpu, verdict
from coda.engine.attention.coverage import has_fp8_cache
from coda.engine.attention.steps import make_step, measure_ms
from coda.engine.attention.trial_steps import Step, steps
from coda.engine.attention.verdict import Outcome, Verdict
from coda.engine.compat.attention_layers import use_backend
from coda.engine.compat.attention_scales import scale_tensors
from coda.kernels.gpu.attention import FP8
from coda.settings import Attention as Plan

COMMAND = (sys.executable, "-P", "-c", f"from {__name__} import main; main()")
MAX_RELATIVE_TIME = 1.1
"""The kernel must be faster on the whole, and at most this slow on any kind of step."""
_TOLERANCE, _FP8_TOLERANCE = 0.02, 0.12
"""The error in a head's output, over its size. With FP8, vLLM also rounds the weights to FP8."""
_CACHE_BYTES = 1 << 30
_NUM_LAYERS, _NUM_ROUNDS = 8, 7
_HANG_S = 10


@dataclass(frozen=True, slots=True)
class Shape:
    """A kind of layer in the model or its drafter."""

    backend: str
    num_heads: int
    num_kv_heads: int
    head_size: int
    dtype: torch.dtype
    kv_cache_dtype: str

    @classmethod
    def of(cls, layer: Attention) -> "Shape":
        heads = (layer.num_heads, layer.num_kv_heads, layer.head_size)
        return cls(layer.attn_backend.get_name(), *heads, layer.dtype, layer.kv_cache_dtype)


@dataclass(frozen=True, slots=True)
class Request:
    config: bytes
    """The engine's configuration, pickled before it came to hold the model's layers."""
    device: torch.device
    shapes: list[Shape]
    block_size: int
    layout: str | None


class _Contestant:
    """One backend's layer and builder."""

    def __init__(self, config: VllmConfig, shape: Shape, device: torch.device, is_ours: bool):
        self.device, self.has_graphs = device, device.type == "cuda"
        self.has_graphs &= config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        self.max_context = config.model_config.max_model_len
        backend = AttentionBackendEnum[shape.backend].get_class()
        name = f"layers.{len(config.compilation_config.static_forward_context)}.attn"
        config.cache_config.cache_dtype = shape.kv_cache_dtype
        config.cache_config.sliding_window, config.cache_config.kv_cache_dtype_skip_layers = (
            None,
            [],
        )
        heads = (shape.num_heads, shape.head_size, shape.head_size**-0.5, shape.num_kv_heads)
        with set_default_torch_dtype(shape.dtype):
            layer = Attention(
                *heads, cache_config=config.cache_config, prefix=name, attn_backend=backend
            ).to(device)
        if has_fp8_cache(layer):
            for scale, value in zip(scale_tensors(layer), (0.75, 1.5, 0.5), strict=True):
                scale.fill_(value)
        if is_ours:
            use_backend(layer, gpu.dividing(backend, Plan.BALANCED))
        self.layer, self.spec = layer, layer.get_kv_cache_config(config).spec
        self.builder = layer.attn_backend.get_builder_cls()(self.spec, [name], config, device)

    def prepare(self, step: Step, query: torch.Tensor, cache: torch.Tensor) -> Any:
        """A function that runs the step through a few layers, and the output that it writes."""
        out = torch.zeros(query.shape, dtype=self.layer.dtype, device=self.device)
        layers = [copy.copy(self.layer) for _ in range(_NUM_LAYERS if out.is_cuda else 1)]
        served = make_step(step.starts, step.lengths, step.table, self.device)
        served = served.replace(num_actual_tokens=len(query))

        def run(metadata: Any) -> None:
            for layer in layers:
                layer.impl.forward(layer, query, None, None, cache, metadata, out)

        is_decode = served.max_query_len <= max_decode_query_len(self.builder.vllm_config)
        if not (self.has_graphs and is_decode):
            return partial(run, self.builder.build(0, served)), out[: step.starts[-1]]
        served.seq_lens.copy_(served.query_start_loc.diff())
        dummy, graph = served.replace(max_seq_len=self.max_context), torch.cuda.CUDAGraph()
        run(self.builder.build_for_cudagraph_capture(dummy))
        _synchronize(self.device)
        captured = self.builder.build_for_cudagraph_capture(dummy)
        with torch.cuda.graph(graph):
            run(captured)
        served.seq_lens.copy_(served.seq_lens_cpu_upper_bound)
        self.builder.build(0, served)  # It renews FlashAttention 3's schedule.
        self._graph_inputs = (served, captured)  # The graph holds only their addresses.
        return graph.replay, out[: step.starts[-1]]


def try_kernel(config: VllmConfig, request: Request, report: Callable[[Verdict], None]) -> Verdict:
    """Before each stage, `report` is given the verdict that holds if the process dies in it."""
    device, times = request.device, {}
    config.cache_config.block_size = request.block_size
    for index, shape in enumerate(request.shapes):
        report(not_ours := Verdict(Outcome.UNFINISHED, "could not run vLLM's own backend"))
        stock, ours = (_Contestant(config, shape, device, is_ours) for is_ours in (False, True))
        cache, is_fp8 = _random_cache(stock, request), has_fp8_cache(stock.layer)
        max_rows = max(2, config.scheduler_config.max_num_seqs)
        sizes = (request.block_size, stock.max_context, max_decode_query_len(config), max_rows)
        for step in steps(len(cache), *sizes):
            report(not_ours)
            size = (step.num_padded_tokens, shape.num_heads, shape.head_size)
            query = torch.randn(size, device=device)
            query = query.to(shape.dtype if stock.layer.query_quant is None else FP8)
            run_stock, expected = stock.prepare(step, query, cache)
            run_stock()
            _synchronize(device)
            if not expected.isfinite().all():
                return not_ours

            report(Verdict(Outcome.FAILED, f"crashed on {step.name}"))
            run_ours, out = ours.prepare(step, query, cache)
            ratios: list[float] = []
            for _ in range(_NUM_ROUNDS if device.type == "cuda" else 1):  # A race may show late.
                out.fill_(torch.nan)
                if not ratios and device.type == "cuda":
                    run_ours()  # It may have to be compiled, which is no hang.
                with _alarm(device):
                    ours_ms = measure_ms(run_ours, device)
                error = (out - expected).float().norm(dim=2) / expected.float().norm(dim=2)
                if not (worst := error.max().item()) <= (_FP8_TOLERANCE if is_fp8 else _TOLERANCE):
                    return Verdict(Outcome.FAILED, f"was off by {worst:.1%} on {step.name}")
                ratios.append(ours_ms / measure_ms(run_stock, device) if step.is_timed else 1)
            if step.is_timed:
                times[step.name + f", shape {index + 1}" * (index > 0)] = statistics.median(ratios)
    return judge(times)


def judge(times: dict[str, float]) -> Verdict:
    """The verdict on a kernel whose output was right, from its relative times."""
    mean, slowest = statistics.geometric_mean(times.values()), max(times, key=times.__getitem__)
    detail = f"took {mean:.2f} times as long as vLLM's, and {times[slowest]:.2f} on {slowest}"
    is_faster = mean < 1 and times[slowest] <= MAX_RELATIVE_TIME
    return Verdict(Outcome.PASSED if is_faster else Outcome.SLOWER, detail, times)


def _random_cache(stock: _Contestant, request: Request) -> torch.Tensor:
    """Far larger than the card's L2 cache, with heads and tokens in the served order."""
    spec, device, num_bytes = stock.spec, request.device, 1 << 20
    if device.type == "cuda":
        num_bytes = min(_CACHE_BYTES, torch.cuda.mem_get_info(device)[0] // 4)
    is_head_major = not (request.layout or "NHC").endswith("NHC")
    middle = (spec.num_kv_heads, spec.block_size)[:: 1 if is_head_major else -1]
    size = (max(1, num_bytes // spec.page_size_bytes), *middle, 2 * spec.head_size)
    cache = torch.randn(size, dtype=stock.layer.dtype, device=device)
    if has_fp8_cache(stock.layer):
        cache = cache.to(FP8).view(spec.dtype)
    return cache if is_head_major else cache.transpose(1, 2)


@contextmanager
def _alarm(device: torch.device) -> Iterator[None]:
    """No handler runs while the driver waits, so SIGALRM's default action ends the process."""
    signal.alarm(_HANG_S if device.type == "cuda" else 0)
    try:
        yield
    finally:
        signal.alarm(0)


def _synchronize(device: torch.device) -> None:
    with _alarm(device):
        if device.type == "cuda":
            torch.cuda.synchronize(device)


def main() -> None:
    report = partial(verdict.report, Path(sys.argv[1]))
    request: Request = pickle.load(sys.stdin.buffer)
    config = pickle.loads(request.config)
    torch.manual_seed(0)
    if request.device.type == "cuda":
        torch.cuda.set_device(request.device)
    try:
        with set_current_vllm_config(config), torch.inference_mode():
            report(try_kernel(config, request, report))
    except torch.OutOfMemoryError:
        report(Verdict(Outcome.UNFINISHED, "ran out of GPU memory"))
