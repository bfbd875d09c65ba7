"""Run by test_suffix.py, in a process where Triton interprets."""

import random
from types import SimpleNamespace as Fields

import numpy as np
import pytest
import torch
from vllm.v1.worker.gpu.spec_decode.suffix import speculator

from coda.engine.drafts.gpu import ScopedSuffixSpeculator
from coda.kernels.cpu import suffix
from tests.kernels.triton_process import DEVICE

NUM_DRAFTS, MAX_LENGTH = 4, 320


def vllm_drafter(corpus_tokens, kind=speculator.SuffixSpeculator, vocabulary=152_000):
    spec = Fields(
        num_speculative_tokens=NUM_DRAFTS,
        suffix_decoding_max_tree_depth=suffix.MAX_MATCH,
        suffix_decoding_corpus_tokens=corpus_tokens,
        suffix_decoding_max_cached_requests=1,
        enable_adaptive_verification=False,
    )
    config = Fields(
        speculative_config=spec,
        scheduler_config=Fields(max_num_seqs=1),
        model_config=Fields(max_model_len=MAX_LENGTH, get_vocab_size=lambda: vocabulary),
    )
    states = Fields(
        all_token_ids=Fields(gpu=torch.zeros(1, MAX_LENGTH, dtype=torch.int32, device=DEVICE)),
        total_len=Fields(gpu=torch.zeros(1, dtype=torch.int32, device=DEVICE)),
        prompt_len=Fields(np=np.zeros(1, np.int32)),
        req_id_to_index={"request": 0},
    )
    return kind(config, DEVICE, states)


def show(drafter, history, num_prompt_tokens=0):
    states = drafter.req_states
    states.all_token_ids.gpu[0, : len(history)] = torch.from_numpy(history)
    states.total_len.gpu[0], states.prompt_len.np[0] = len(history), num_prompt_tokens


def vllm_drafts(drafter, history):
    show(drafter, history)
    one = torch.ones(1, dtype=torch.int32, device=DEVICE)
    batch = Fields(num_reqs=1, idx_mapping=one - 1, idx_mapping_np=np.zeros(1, np.intp))
    batch.seq_lens_cpu_upper_bound = torch.tensor([len(history) - 1])
    drafts = drafter.propose(batch, None, None, None, None, one, one - 1, one.long(), *[None] * 3)
    return drafts[0, : drafter.num_valid[0]].tolist()


@pytest.mark.parametrize("corpus_tokens", [0, 200])  # The ring wraps several times.
def test_the_drafts_are_those_of_vllms_kernels(corpus_tokens, monkeypatch):
    monkeypatch.setattr(
        speculator, "async_tensor_h2d", lambda x, to, dtype: torch.tensor(x).to(to, dtype)
    )
    rng, theirs = random.Random(corpus_tokens), vllm_drafter(corpus_tokens)
    phrases = [rng.choices(range(9), k=rng.choice([2, 3, 6, 30])) for _ in range(8)]
    corpus, ours, sources = (
        suffix.Corpus.empty(corpus_tokens),
        np.empty(NUM_DRAFTS, np.int32),
        set(),
    )
    for _ in range(14 if corpus_tokens else 6):
        text = [token for phrase in rng.choices(phrases, k=200) for token in phrase]
        history = np.array(text[: rng.choice([8, 20, 50, 300])], np.int32)
        prompt = history[: rng.randint(1, len(history))]
        count, _, from_corpus = suffix.propose(corpus, prompt, ours)
        assert ours[:count].tolist() == vllm_drafts(theirs, prompt)
        sources.add(from_corpus)
        suffix.remember(corpus, history, len(prompt))
        show(theirs, history, len(prompt))
        theirs.on_requests_finished(["request"])
    assert sources == ({False, True} if corpus_tokens else {False})
    assert corpus.tokens.tolist() == theirs.corpus.tolist()


class TestScopes:
    """Coda's subclass, on vLLM's own kernels."""

    RESPONSE = np.arange(151_000, 151_020, dtype=np.int32)

    def ask(self, drafter, scope, history=RESPONSE[:8]):
        drafter.add_request(0, Fields(coda_scope=scope))
        drafts = vllm_drafts(drafter, history)
        assert drafter.req_states.all_token_ids.gpu[0, : len(history)].tolist() == [*history]
        return drafts

    def finish(self, drafter, scope):
        drafter.add_request(0, Fields(coda_scope=scope))
        show(drafter, self.RESPONSE, num_prompt_tokens=4)
        before = drafter.req_states.all_token_ids.gpu.clone()
        drafter.on_requests_finished({"request", "one that never ran"})
        assert torch.equal(drafter.req_states.all_token_ids.gpu, before)

    def test_a_response_is_drafted_only_within_its_scope(self):
        drafter = vllm_drafter(4096, ScopedSuffixSpeculator)
        self.finish(drafter, b"ann")
        assert self.ask(drafter, b"bob") == []
        assert self.ask(drafter, b"ann") == [*self.RESPONSE[8:12]]
        assert self.ask(drafter, b"bob", np.int32([5, 6, 7, 8, 5])) == [6, 7, 8, 5]

    def test_a_tag_is_reused_only_after_the_corpus_is_emptied(self):
        drafter = vllm_drafter(4096, ScopedSuffixSpeculator, vocabulary=(1 << 28) - 1)  # 3 tags.
        self.finish(drafter, b"ann")
        assert self.ask(drafter, b"bob") == self.ask(drafter, b"cy") == []
        assert self.ask(drafter, b"ann")
        assert self.ask(drafter, b"dee") == self.ask(drafter, b"ann") == []
