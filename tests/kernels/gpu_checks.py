"""Run by test_gpu.py, in a process of its own."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from coda.kernels.geometry import Geometry
from coda.kernels.gpu import plan
from coda.kernels.gpu.attention import FP8, Decoder, Scales
from coda.kernels.gpu.tuning import Card, Tuning
from tests.kernels.cases import decode_lengths, make_case
from tests.kernels.triton_process import DEVICE, EXAMPLES

SMALL = Geometry(6, 2, 64, 16)
# A group that is no power of two, a padded head, and drafts that take two bands or three.
GEOMETRIES = [SMALL, Geometry(8, 1, 128, 256), Geometry(1, 1, 80, 48), Geometry(20, 1, 32, 16)]
CARD = Card.of(DEVICE)


def make_decoder(geometry, max_query_len=1, programs=3, is_fp8=False, card=CARD):
    """With few programs, and short prefixes shared, a small step reaches every path."""
    tuning = Tuning.fitting(card, geometry, max_query_len, is_fp8)
    tuning = replace(tuning, programs_per_sm=geometry.num_kv_heads, min_shared=64)
    card = replace(card, processors=programs)
    return Decoder(geometry, DEVICE, max_query_len, is_fp8=is_fp8, card=card, tuning=tuning)


def rows_of(case):
    return [torch.tensor(a, device=DEVICE) for a in (case.starts, case.lengths, case.table)]


def attend(decoder, case, query=None, cache=None, scales=Scales()):  # noqa: B008
    query = (case.query if query is None else query).to(DEVICE)
    cache = (case.gpu_cache() if cache is None else cache).to(DEVICE)
    out, rows = case.poisoned_output().contiguous().to(DEVICE), rows_of(case)
    decoder.plan(*rows)
    decoder.run(query, cache, out, rows[2], case.scale, scales)
    return out


def spans_of(decoder, column):
    """That column of each span that is in use."""
    spans = decoder.spans.flatten(0, 1).cpu()
    return spans[spans[:, plan.COUNT.value] > 0, column.value]


@settings(max_examples=EXAMPLES)
@given(st.sampled_from(GEOMETRIES), st.sampled_from([torch.float16, torch.bfloat16]), st.data())
def test_unequal_drafts_match_float64(geometry, dtype, data):
    most = data.draw(st.sampled_from([16, 8, 1]))
    lengths = data.draw(decode_lengths(geometry.block_size, longest=700, max_rows=3))
    query_lens = [data.draw(st.integers(1, min(most, max(1, length)))) for length in lengths]
    padding = [0] * data.draw(st.integers(0, 2))
    case = make_case(geometry, lengths + padding, query_lens + padding, dtype)
    case.check(attend(make_decoder(geometry, most, data.draw(st.integers(1, 5))), case))


@settings(max_examples=EXAMPLES)
@given(st.sampled_from([SMALL, Geometry(12, 1, 32, 48)]), st.data())
def test_any_tree_of_shared_prefixes_matches_float64(geometry, data):
    lengths = data.draw(st.lists(st.sampled_from([200, 330, 96, 9]), min_size=3, max_size=6))
    prefixes = st.sampled_from([96, 192, 330, 0])
    shared = [
        (row, data.draw(st.integers(0, row - 1)), data.draw(prefixes))
        for row in range(1, len(lengths))
    ]
    query_lens = [data.draw(st.sampled_from([8, 1, 3])) for _ in lengths]
    case = make_case(geometry, lengths, query_lens, torch.float16, shared)
    case.check(attend(make_decoder(geometry, 8, data.draw(st.integers(1, 4))), case))


@pytest.mark.parametrize(
    ("query_lens", "saved"), [([1, 3, 1, 1, 2, 1], 2 * 128 + 64), ([8, 4, 4, 1, 4, 8], 128)]
)
def test_a_prefix_is_read_once_for_as_many_tokens_as_a_program_takes(query_lens, saved):
    """Rows 0, 2 and 4 are a family, and so are 1 and 5. A program takes eight tokens."""
    geometry, lengths = Geometry(8, 1, 16, 16), [200, 150, 140, 100, 170, 90]
    shared = [(2, 0, 128), (4, 0, 128), (5, 1, 64)]
    case = make_case(geometry, lengths, query_lens, torch.float16, shared)
    case.check(attend(decoder := make_decoder(geometry, 8), case))
    read = spans_of(decoder, plan.END) - spans_of(decoder, plan.BEGIN)
    assert read.sum() == sum(lengths) - saved


def test_the_smallest_tile_matches_float64():
    geometry, card = Geometry(8, 1, 256, 48), replace(CARD, shared_bytes=100 << 10)
    case = make_case(geometry, [150, 131, 7], [4, 2, 4], torch.float16, [(1, 0, 96)])
    case.check(attend(decoder := make_decoder(geometry, 4, card=card), case))
    assert decoder.tuning.tile == 16


def test_requests_share_only_up_to_their_first_different_block():
    case = make_case(SMALL, [300, 300], dtype=torch.float16)
    own = case.table[1, 5]
    case.table[1, :18] = case.table[0, :18]
    case.table[1, 5] = own
    case.check(attend(decoder := make_decoder(SMALL), case))
    assert sorted(spans_of(decoder, plan.BEGIN).tolist()) == [0, 80, 80]


def test_a_full_step_of_long_contexts_is_spread_evenly_over_a_large_card():
    """Only planned. Each request begins with a prefix that takes several turns to compare."""
    geometry, size = Geometry(32, 4, 128, 16), 128 if DEVICE.type == "cuda" else 12
    decoder = Decoder(geometry, DEVICE, 8, card=replace(CARD, processors=132))
    lengths = torch.linspace(30_000, 250_000, size).int()
    table = torch.arange(size << 14, dtype=torch.int32).view(size, -1)
    table[:, :1100] = table[0, :1100]
    starts = torch.arange(size + 1, dtype=torch.int32) * 4
    decoder.plan(*(t.to(DEVICE) for t in (starts, lengths, table)))
    read = spans_of(decoder, plan.END) - spans_of(decoder, plan.BEGIN)
    assert read.sum() == lengths.sum() - size // 2 * 1100 * 16
    last = spans_of(decoder, plan.PROGRAM) + spans_of(decoder, plan.NUM_PARTS)
    assert last[-1] == decoder.num_programs == 66


@pytest.mark.parametrize("has_fp8", [False, True])
@pytest.mark.parametrize("is_query_fp8", [False, True])
def test_an_fp8_cache_matches_float64_of_the_same_numbers(has_fp8, is_query_fp8):
    """One KV head's numbers are mostly subnormal, and the other's reach FP8's largest."""
    if has_fp8 and DEVICE.type == "cuda" and not CARD.has_fp8:
        pytest.skip("this card has no FP8")
    case = make_case(SMALL, [150, 5, 70], [1, 5, 8], torch.bfloat16)
    of_keys, of_values = torch.tensor([100, 0.005]), torch.tensor([0.005, 100])
    of_query = torch.tensor(0.25) if is_query_fp8 else None

    def quantized(tensor, scale):
        small = (tensor / scale).clamp(-448, 448).to(FP8)
        return small, small.double() * scale

    query, exact_query = quantized(case.query, of_query) if is_query_fp8 else (case.query,) * 2
    (keys, exact_keys), (values, exact_values) = map(
        quantized, (case.keys, case.values), (of_keys[:, None], of_values[:, None])
    )
    cache = replace(case, keys=keys.view(torch.int8), values=values.view(torch.int8)).gpu_cache()
    card = CARD if has_fp8 == CARD.has_fp8 else replace(CARD, capability=89 if has_fp8 else 80)
    scales = Scales(*(s if s is None else s.to(DEVICE) for s in (of_query, of_keys, of_values)))
    decoder = make_decoder(SMALL, 8, programs=1, is_fp8=True, card=card)
    out = attend(decoder, case, query, cache.view(FP8), scales)
    replace(case, query=exact_query.bfloat16(), keys=exact_keys, values=exact_values).check(out)


def test_a_row_cut_into_more_parts_than_are_merged_at_once():
    geometry = Geometry(32, 1, 128, 16)  # Two parts at a time.
    case = make_case(geometry, [1, 700, 2], dtype=torch.float16)
    case.check(attend(decoder := make_decoder(geometry, programs=8), case))
    assert spans_of(decoder, plan.NUM_PARTS).max() > 4


def test_scores_far_apart_neither_overflow_nor_vanish():
    case = make_case(SMALL, [300, 40], [4, 1], torch.float16)
    case.query *= 60
    case.check(attend(make_decoder(SMALL, 8), case))


def test_prefill_rows_are_left_alone_and_other_orders_in_memory_are_read():
    case = make_case(SMALL, [100, 90, 200], [1, 9, 8], torch.float16)
    spaced = case.query.repeat(1, 1, 2)[..., : SMALL.head_size]
    out = attend(make_decoder(SMALL, 8), case, spaced, case.gpu_cache().contiguous())
    assert out[1:10].isnan().all()
    out[1:10] = case.expected()[1:10].to(out)
    case.check(out)


def test_one_launch_replays_with_changing_lengths_and_drafts():
    """On a GPU it is a CUDA graph, captured as vLLM captures: with no context."""
    case = make_case(SMALL, [250] * 3, [4] * 3, torch.float16, shared=[(2, 0, 128)])
    query, cache = case.query.to(DEVICE), case.gpu_cache().to(DEVICE)
    out, (starts, lengths, table) = torch.empty_like(query), rows_of(case)
    decoder = make_decoder(SMALL, 8, programs=2)

    def step():
        decoder.plan(starts, lengths, table)
        decoder.run(query, cache, out, table, case.scale)

    lengths.fill_(4)
    step()
    if DEVICE.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay
    for new, contexts in [([8, 1, 3], [250, 1, 200]), ([5, 7, 0], [129, 128, 0])]:
        case.starts, case.lengths = np.cumsum([0, *new]), np.array(contexts)
        starts.copy_(torch.from_numpy(case.starts))
        lengths.copy_(torch.from_numpy(case.lengths))
        out.fill_(torch.nan)
        step()
        case.check(out)


def test_what_the_kernel_cannot_take_is_refused():
    with pytest.raises(ValueError, match="exceed"):
        attend(make_decoder(SMALL), make_case(SMALL, [5] * 129, dtype=torch.float16))
    with pytest.raises(ValueError, match="float32"):
        attend(make_decoder(SMALL), make_case(SMALL, [5]))
    with pytest.raises(ValueError, match="float16 cache"):
        attend(make_decoder(SMALL, is_fp8=True), make_case(SMALL, [5], dtype=torch.float16))
    with pytest.raises(ValueError, match="1 to 16"):
        make_decoder(SMALL, 17)
