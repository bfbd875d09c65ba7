"""Run by test_gpu.py, in a process of its own."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from coda.kernels.geometry import Geometry
from coda.kernels.gpu.attention import Decoder
from tests.kernels.cases import decode_lengths, make_case
from tests.kernels.triton_process import DEVICE

SMALL = Geometry(6, 2, 64, 16)
GEOMETRIES = [SMALL, Geometry(8, 1, 128, 256), Geometry(1, 1, 80, 48), Geometry(20, 1, 32, 16)]


def on_device(case):
    """`Decoder.run`'s arguments."""
    tensors = (case.query, case.gpu_cache(), case.poisoned_output().contiguous())
    rows = map(torch.from_numpy, (case.starts, case.lengths, case.table))
    return [t.to(DEVICE) for t in (*tensors, *rows)] + [case.scale]


@pytest.mark.parametrize("variant", ["whole", "cohorts", "balanced"])
@settings(max_examples=12)
@given(st.sampled_from(GEOMETRIES), st.sampled_from([torch.float16, torch.bfloat16]), st.data())
def test_decode_matches_float64(variant, geometry, dtype, data):
    lengths = data.draw(decode_lengths(geometry.block_size, longest=1200, max_rows=4))
    padding = data.draw(st.integers(0, 2))
    case = make_case(geometry, lengths + [0] * padding, [1] * len(lengths) + [0] * padding, dtype)
    query, cache, out, starts, lengths, table, scale = on_device(case)
    size = len(lengths)
    for low, high in [(0, size // 2), (size // 2, size)] if variant == "cohorts" else [(0, size)]:
        if variant == "balanced":
            decoder = Decoder(geometry, 8, DEVICE, num_programs=data.draw(st.integers(1, 9)))
        else:
            decoder = Decoder(geometry, size, DEVICE, splits=data.draw(st.integers(1, 3)))
        decoder.run(
            query, cache, out, starts[low : high + 1], lengths[low:high], table[low:high], scale
        )
    case.check(out)


def test_a_row_cut_into_more_parts_than_are_merged_at_once():
    geometry = Geometry(8, 1, 128, 16)
    case = make_case(geometry, [1, 1400, 2], dtype=torch.float16)
    decoder, arguments = Decoder(geometry, 3, DEVICE, num_programs=24), on_device(case)
    assert decoder.constants["CHUNK"] < 1400 // decoder.constants["TILE"]
    decoder.run(*arguments)
    case.check(arguments[2])


def test_prefill_rows_are_left_alone_and_head_major_blocks_are_read():
    case = make_case(SMALL, [300, 90, 700], [1, 5, 1], torch.float16)
    query, cache, out, *rest = on_device(case)
    Decoder(SMALL, 3, DEVICE).run(query, cache.contiguous(), out, *rest)
    assert out[1:6].isnan().all()
    out[1:6] = case.expected()[1:6].to(out)
    case.check(out)


def test_one_launch_replays_with_changing_lengths():
    """On a GPU it is a CUDA graph, captured as vLLM captures: every length is 1."""
    case = make_case(SMALL, [900] * 4, dtype=torch.float16)
    arguments, decoder = on_device(case), Decoder(SMALL, 4, DEVICE)
    out, lengths = arguments[2], arguments[4]
    lengths.fill_(1)
    decoder.run(*arguments)
    graph = None
    if DEVICE.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            decoder.run(*arguments)
    for step in ([900, 1, 17, 0], [129, 128, 900, 899], [1, 1, 1, 1]):
        case.lengths = np.array(step, np.int32)
        lengths.copy_(torch.from_numpy(case.lengths))
        out.fill_(torch.nan)
        graph.replay() if graph else decoder.run(*arguments)
        case.check(out)


def test_what_the_kernel_cannot_take_is_refused():
    with pytest.raises(ValueError, match="exceed"):
        Decoder(SMALL, 1, DEVICE).run(*on_device(make_case(SMALL, [5, 5], dtype=torch.float16)))
    with pytest.raises(ValueError, match="float32"):
        Decoder(SMALL, 1, DEVICE).run(*on_device(make_case(SMALL, [5])))
