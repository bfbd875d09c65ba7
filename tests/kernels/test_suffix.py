from pathlib import Path

import numpy as np
import pytest

from coda.kernels.cpu import suffix
from tests.kernels.triton_process import run_checks


@pytest.mark.slow
def test_the_rule_is_vllms():
    run_checks(Path(__file__).with_name("suffix_checks.py"))


def replayed(prompt, output, corpus):
    runs = np.zeros(64, np.int64)
    steps = suffix.replay(corpus, np.array([*prompt, *output], np.int32), len(prompt), 4, runs)
    return steps, {length: count for length, count in enumerate(runs) if count}


def test_a_copy_takes_a_step_for_every_five_tokens_and_new_text_one_for_each():
    assert replayed(range(100), range(10, 31), suffix.Corpus.empty(0)) == (4, {20: 1})
    assert replayed(range(100), range(110, 131), suffix.Corpus.empty(0)) == (20, {1: 20})


def test_a_finished_response_is_drafted_for_the_next_request():
    corpus = suffix.Corpus.empty(1 << 14)
    assert replayed([1, 2, 3], range(10, 31), corpus)[0] == 20
    assert replayed([7, 2, 3], range(10, 31), corpus)[0] == 4
