"""Which numbers of a recurrent state the audit of stored KV compares."""

import pytest
import torch

from coda.engine.audit import chunks

WINDOW, CHANNELS = 3, 8


@pytest.mark.parametrize("num_drafts", [0, 7])
@pytest.mark.parametrize("is_dim_first", [False, True])
def test_a_convolutions_window_counts_and_the_places_for_drafts_do_not(
    monkeypatch, is_dim_first, num_drafts
):
    monkeypatch.setattr(chunks, "is_conv_state_dim_first", lambda: is_dim_first)
    width = WINDOW + num_drafts
    fresh = torch.ones((1, CHANNELS, width) if is_dim_first else (1, width, CHANNELS))
    parts = [chunks._state_part(0, fresh, True, num_drafts)]
    right, noticed = fresh.flatten().view(torch.uint8), []
    for place in range(width):
        stored = fresh.index_fill(2 if is_dim_first else 1, torch.tensor(place), 2)
        noticed.append(chunks.distance(parts, stored.flatten().view(torch.uint8), right, right) > 0)
    assert noticed == [True] * WINDOW + [False] * num_drafts
