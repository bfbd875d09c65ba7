"""Compiles the GPU kernels for cards that are not here, and reads what each would take."""

import re
import subprocess
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from coda.kernels.gpu.attention import FP8, Decoder, Scales
from coda.kernels.gpu.tuning import Card
from tests.kernels.cases import make_case

CARDS = {
    capability: Card(capability, 4, kibibytes << 10)
    for capability, kibibytes in {80: 164, 86: 100, 89: 100, 90: 228, 100: 228, 120: 100}.items()
}


class Compiled(NamedTuple):
    ptx: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    tensor_memory_columns: int


def calls(card, geometry, dtype, max_query_len, is_fp8, tuning=None):
    """The decoder, and its launches for a step: the two that plan, then a layer's."""
    case, cpu = make_case(geometry, [40], dtype=dtype), torch.device("cpu")
    decoder = Decoder(geometry, cpu, max_query_len, is_fp8=is_fp8, card=card, tuning=tuning)
    starts, lengths, table = map(torch.from_numpy, (case.starts, case.lengths, case.table))
    query, cache, scales = case.query, case.gpu_cache(), Scales()
    if is_fp8:
        query, cache, scales = query.to(FP8), cache.to(FP8), Scales(*torch.ones(3, 4)[:, :1])
    layer = decoder.run_call(query, cache, case.query, table, case.scale, scales)
    return decoder, (*decoder.plan_calls(starts, lengths, table), layer)


def compile_call(call, card):
    """With the types, alignments and constants that Triton's own launcher would find."""
    kernel, target = call.kernel, GPUTarget("cuda", card.capability, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound = bind(*call.arguments, **call.keywords)
    options, *source = kernel._pack_args(backend, call.keywords, *bound)
    compiled = triton.compile(ASTSource(kernel, *source), target, vars(options))
    with NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    metadata = compiled.metadata
    return Compiled(compiled.asm["ptx"], metadata.shared, registers, stack, metadata.tmem_size or 0)
