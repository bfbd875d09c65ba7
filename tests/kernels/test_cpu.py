import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from coda.kernels.cpu import native, pieces
from coda.kernels.cpu.attention import plan, run
from coda.kernels.cpu.cache import quantize, write_kv
from coda.kernels.geometry import Geometry
from tests.kernels.cases import TOLERANCE, decode_lengths, make_case

SMALL = Geometry(9, 3, 64, 32)
# Groups of 1 to 8 and beyond a piece's rows; odd and even numbers of panels; several tiles a block.
GEOMETRIES = [
    SMALL,
    Geometry(8, 1, 128, 128),
    Geometry(2, 2, 16, 32),
    Geometry(4, 2, 80, 96),
    Geometry(7, 1, 32, 64),
    Geometry(5, 1, 48, 32),
]
geometries, dtypes = st.sampled_from(GEOMETRIES), st.sampled_from(list(TOLERANCE))
examples = settings(max_examples=40)


def planned(case, **options):
    return plan(case.geometry, case.starts, case.lengths, case.table, **options)


def attend(case, launches, **features):
    out, cache = case.poisoned_output(), case.cpu_cache()
    for launch in launches:
        run(launch, case.query, cache, out, case.scale, **features)
    return out


def tokens_read(launch):
    return launch.pieces[:, pieces.END] - launch.pieces[:, pieces.BEGIN]


@pytest.fixture
def threads(monkeypatch):
    """vLLM's CPU worker disables `torch.set_num_threads` in a process where it has run."""
    return lambda count: monkeypatch.setattr(torch, "get_num_threads", lambda: count)


@pytest.mark.parametrize("variant", ["whole", "cohorts", "balanced"])
@examples
@given(geometries, dtypes, st.data())
def test_decode_matches_float64(variant, geometry, dtype, data):
    lengths = data.draw(decode_lengths(geometry.block_size, longest=3000))
    padding = data.draw(st.integers(0, 2))
    case = make_case(geometry, lengths + [0] * padding, [1] * len(lengths) + [0] * padding, dtype)
    cohorts = np.array_split(case.lengths.argsort(), 2 if variant == "cohorts" else 1)
    case.check(
        attend(case, [planned(case, rows=r, balanced=variant == "balanced") for r in cohorts])
    )


@examples
@given(geometries, dtypes, st.booleans(), st.data())
def test_prefill_beside_decode_matches_float64(geometry, dtype, balanced, data):
    rows = data.draw(
        st.lists(
            st.tuples(st.integers(0, 1200), st.sampled_from([1, 1, 2, 33, 110])),
            min_size=1,
            max_size=4,
        )
    )
    case = make_case(geometry, [sum(row) for row in rows], [new for _, new in rows], dtype)
    case.check(attend(case, [planned(case, balanced=balanced)]))


@settings(max_examples=15)
@given(geometries, st.sampled_from([0.01, 1, 200]))
def test_an_fp8_cache_matches_float64_of_the_same_numbers(geometry, spread):
    """The spreads reach FP8's subnormal numbers, and past its largest."""
    case = make_case(geometry, [1, 700, 300, 70], [1, 1, 40, 70])
    case.keys, case.values = quantize(case.keys, 1 / spread), quantize(case.values, 1 / spread)
    case.query /= spread
    out = attend(case, [planned(case)])
    case.keys, case.values = case.keys.float(), case.values.float() / spread
    case.check(out / spread)


@examples
@given(geometries, st.data())
def test_any_tree_of_shared_prefixes_matches_float64(geometry, data):
    lengths = data.draw(
        st.lists(st.sampled_from([1, 640, 1152, 1300, 2000]), min_size=2, max_size=16)
    )
    prefixes = st.sampled_from([0, 128, 640, 640, 1152, 2000])
    shared = [
        (row, data.draw(st.integers(0, row - 1)), data.draw(prefixes))
        for row in range(1, len(lengths))
    ]
    query_lens = [min(length, data.draw(st.sampled_from([1, 1, 3, 16, 17]))) for length in lengths]
    case = make_case(geometry, lengths, query_lens, shared=shared)
    case.check(attend(case, [planned(case)]))


@examples
@given(geometries, dtypes, st.sampled_from([0, 0, 5, 700]), st.data())
def test_unequal_drafts_match_float64(geometry, dtype, window, data):
    contexts = data.draw(decode_lengths(geometry.block_size, longest=3000, max_rows=5))
    query_lens = [data.draw(st.integers(1, 16) | st.just(40)) for _ in contexts]
    case = make_case(geometry, np.add(contexts, query_lens).tolist(), query_lens, dtype)
    case.check(attend(case, [planned(case, window=window)], window=window), window=window)


@pytest.mark.parametrize("branch", [range(10, 14), range(14, 18)])
def test_a_branch_of_a_prefix_that_more_requests_share_than_fit_a_piece(branch):
    """Its requests lie in different pieces of the common prefix, and must agree on their parts."""
    shared = [(row, 0, 640) for row in range(1, 19)] + [(row, branch[0], 1280) for row in branch]
    case = make_case(Geometry(8, 1, 16, 32), [1300] * 19, shared=shared)
    case.check(attend(case, [planned(case)]))


@examples
@given(
    geometries,
    st.sampled_from([0, 1, 31, 32, 33, 700]),
    st.sets(st.sampled_from(["soft_cap", "alibi_slopes", "sinks"])),
    st.booleans(),
)
def test_windows_caps_slopes_and_sinks_match_float64(geometry, window, used, plan_knows_window):
    case = make_case(geometry, [1, 1500, 900, 70, 0], [1, 1, 40, 70, 1], shared=[(2, 1, 640)])
    per_head = torch.linspace(0.001, 1, geometry.num_heads)
    features = {"soft_cap": 2.0, "alibi_slopes": per_head / 10, "sinks": per_head * 6}
    features = {name: features[name] for name in used} | {"window": window}
    launch = planned(case, window=window if plan_knows_window else 0)
    case.check(attend(case, [launch], **features), **features)


@pytest.mark.parametrize("plan_window", [0, 64])
def test_blocks_that_left_the_window_are_not_read(plan_window):
    case = make_case(SMALL, [1000, 800], [1, 40])
    expected = case.expected(window=64)
    case.table[0, : (1000 - 64) // 32] = case.table[1, : (760 - 63) // 32] = 0  # all NaN
    out = attend(case, [planned(case, window=plan_window)], window=64)
    torch.testing.assert_close(out, expected.float())


def test_scores_far_apart_neither_overflow_nor_vanish():
    case = make_case(SMALL, [2500, 40])
    case.query *= 60
    out = attend(case, [planned(case)])
    torch.testing.assert_close(out.double(), case.expected(), atol=1e-3, rtol=0)


def test_a_group_wider_than_a_piece_matches_float64():
    case = make_case(Geometry(100, 1, 16, 32), [700, 50], [1, 5])
    case.check(attend(case, [planned(case)]))


@pytest.mark.parametrize("openmp", [True, False])
def test_every_layer_of_a_step_gets_the_same_bits_on_many_threads(threads, monkeypatch, openmp):
    threads(7)
    if not openmp:
        monkeypatch.setattr(native, "_openmp_parallel", None)
    case = make_case(SMALL, [6000, 3, 1500])
    launch = planned(case)
    first, *later = (attend(case, [launch]) for _ in range(10))
    case.check(first)
    assert all(torch.equal(first, out) for out in later)


def test_a_cohort_leaves_the_other_rows_alone():
    case = make_case(SMALL, [10, 900, 20])
    out = attend(case, [planned(case, rows=np.array([2, 0]))])
    assert out.isnan().flatten(1).all(1).tolist() == [False, True, False]


def long_step(lengths, query_lens=None):
    table = np.arange(len(lengths) * 8192).reshape(len(lengths), -1)
    return np.cumsum([0, *(query_lens or [1] * len(lengths))]), np.array(lengths), table


def test_decode_pieces_stay_near_equal_beside_a_prefill(threads):
    threads(8)
    launch = plan(SMALL, *long_step([10_000, 20_000, 200_000, 3000], [1, 1, 1, 64]))
    decode = tokens_read(launch)[launch.pieces[:, pieces.REQUEST] < 3]
    assert decode.sum() == 230_000
    assert decode.max() < 1.25 * decode.min()
    assert len(decode) > 8 * 8


def test_a_token_and_its_drafts_read_their_kv_once_on_all_threads(threads):
    threads(8)
    step = long_step([60_000, 9000, 300, 3000], [16, 5, 1, 64])
    launch = plan(Geometry(32, 4, 128, 32), *step)
    requests = launch.pieces[:, pieces.REQUEST]
    assert tokens_read(launch)[requests < 3].sum() == 69_300
    assert (requests == 0).sum() > 8 * 8


@pytest.mark.parametrize("query_lens", [[1, 1, 1, 1], [8, 1, 16, 3]])
def test_shared_blocks_are_read_once(query_lens):
    starts, lengths, table = long_step([5000, 6000, 7000, 8000], query_lens)
    table[1:3, :32] = table[0, :32]
    table[2, :64] = table[0, :64]
    assert tokens_read(plan(SMALL, starts, lengths, table)).sum() == 26_000 - 1024 - 2048


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's torch is known to use OpenMP")
def test_the_kernel_runs_on_torchs_own_threads():
    assert native._openmp_parallel is not None


def test_a_second_process_compiles_nothing():
    case = make_case(SMALL, [40])
    attend(case, [planned(case)])
    script = (
        "from tests.kernels.test_cpu import *\n"
        "case = make_case(SMALL, [40]); case.check(attend(case, [planned(case)]))"
    )
    environment = os.environ | {"NUMBA_DEBUG_CACHE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    log = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert (log.count("data loaded"), log.count("data saved")) == (3, 0)


def test_padding_slots_are_not_written_and_foreign_ones_are_refused():
    cache, ones = torch.zeros(2, *SMALL.block_shape), torch.ones(2, 3, 64)
    write_kv(cache, ones, ones, torch.tensor([-1, 63]))
    assert cache.sum(dim=(1, 2, 3)).tolist() == [0, 2 * 3 * 64]
    with pytest.raises(IndexError, match="outside"):
        write_kv(cache, ones, ones, torch.tensor([0, 64]))


def test_shapes_that_would_reach_past_the_data_are_refused():
    case = make_case(SMALL, [40, 50])
    with pytest.raises(ValueError, match="exceeds its block table"):
        plan(SMALL, case.starts, np.array([40, 5000]), case.table)
    with pytest.raises(ValueError, match="planned shape"):
        run(planned(case), case.query[:1], case.cpu_cache(), case.poisoned_output()[:1], 1.0)
    with pytest.raises(ValueError, match="multiple of 32"):
        run(planned(case), case.query, torch.zeros(9, 3, 16, 128), case.poisoned_output(), 1.0)
