import pytest

from coda.errors import UserError
from coda.settings import format_size, parse_size, preset


@pytest.mark.parametrize(
    ("text", "size"),
    [("0", 0), ("512MiB", 512 << 20), ("96G", 96 << 30), ("1.5 gib", 3 << 29), ("2TB", 2 * 10**12)],
)
def test_sizes_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1G", "1,5G", "lots", "1e9", "64", "9" * 400 + "G"])
def test_anything_else_is_refused(text):
    with pytest.raises(UserError, match="is not a size"):
        parse_size(text)


def test_sizes_print_in_binary_units():
    assert [format_size(n) for n in (5, 3 << 29, 1 << 41)] == ["5 B", "1.5 GiB", "2 TiB"]


def test_an_unknown_policy_lists_the_known_ones():
    with pytest.raises(UserError, match=r"Unknown policy 'fifo'\. Choose one of: vllm, "):
        preset("fifo")


def test_each_flat_setting_can_be_overridden_alone():
    policy = preset("coda")
    for name in policy.flat():
        assert policy.override(**{name: 250}).flat() == policy.flat() | {name: 250}


def test_the_flat_names_are_those_that_stored_settings_use():
    released = """routing admission prefill_cost tau_ms max_wait_ms cache_aware_threshold reclaim
    prefetch attention patience hold_ms headroom slo_ttft_ms slo_ttft_ms_per_1k slo_tbt_ms
    bound_step pause fair_users"""
    assert preset("vllm").flat().keys() >= set(released.split())
