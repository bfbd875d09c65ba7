import re
import subprocess
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from coda.kernels.geometry import Geometry
from coda.kernels.gpu.attention import Decoder, Tuning
from coda.kernels.gpu.kernel import decode
from tests.kernels.cases import make_case
from tests.kernels.triton_process import run_checks

SHARED_BYTES_PER_SM = {80: 164 << 10, 89: 100 << 10, 90: 228 << 10, 100: 228 << 10, 120: 100 << 10}
TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.int32: "i32"}


def test_the_kernel_matches_float64():
    run_checks(Path(__file__).with_name("gpu_checks.py"))


def compile_for(capability, geometry, dtype):
    """With the types and alignments that a launch would find."""
    case = make_case(geometry, [40], dtype=dtype)
    max_rows = 1024 if capability in (90, 100) else 256  # vLLM's default --max-num-seqs
    tuning = Tuning.fitting(SHARED_BYTES_PER_SM[capability])
    decoder = Decoder(geometry, max_rows, torch.device("cpu"), tuning=tuning)
    rows = map(torch.from_numpy, (case.starts, case.lengths, case.table))
    arguments = decoder.arguments(case.query, case.gpu_cache(), case.query, *rows, case.scale)
    signature, aligned = dict.fromkeys(decode.arg_names, "constexpr"), {}
    for param, value in zip(decode.params, arguments, strict=False):
        if torch.is_tensor(value):
            signature[param.name], value = f"*{TYPES[value.dtype]}", value.data_ptr()
        else:
            signature[param.name] = "i32" if isinstance(value, int) else "fp32"
        if value % 16 == 0 and not (
            param.do_not_specialize or param.do_not_specialize_on_alignment
        ):
            aligned[(param.num,)] = [["tt.divisibility", 16]]
    source = ASTSource(decode, signature, decoder.constants, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), decoder.options)


@pytest.mark.parametrize(
    ("capability", "geometry", "dtype"),
    [
        (80, Geometry(32, 4, 128, 16), torch.bfloat16),
        (90, Geometry(32, 4, 128, 256), torch.bfloat16),
        (80, Geometry(9, 3, 64, 16), torch.float16),
        (90, Geometry(16, 2, 256, 16), torch.float16),
        (89, Geometry(32, 4, 128, 16), torch.bfloat16),
        (100, Geometry(32, 4, 128, 16), torch.bfloat16),
        (120, Geometry(16, 2, 256, 16), torch.bfloat16),
    ],
)
def test_the_kernel_compiles_and_its_programs_fit_at_once(capability, geometry, dtype, tmp_path):
    kernel = compile_for(capability, geometry, dtype)
    ptx, tuning = kernel.asm["ptx"], Tuning()
    assert "mma." in ptx, "tensor cores"
    assert re.search(r"cp\.async\.cg.*0x10", ptx), "KV is fetched ahead, 16 bytes at a time"
    assert (
        tuning.programs_per_sm * (kernel.metadata.shared + 1024) <= SHARED_BYTES_PER_SM[capability]
    )
    (cubin := tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True
    )
    assert "STACK:0 " in usage, "no register spills"
