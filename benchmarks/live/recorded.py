"""Makes the tiny model say what real agents said, so that drafts are right as often as for them.

The client sends each round's output along with its prompt, and vLLM's trace replay puts those
tokens in place of the sampled ones. The model still computes every token and every draft, and the
drafter sees only what it would in any request.
"""

from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks.simulated.simulations import TRACE
from coda.bench import live
from coda.bench.client import Client
from coda.bench.prompts import Context
from testkit.tiny_model import VOCABULARY

TOKENS = TRACE.with_name("agent-tokens.npz")
ENGINE_FLAGS = "--enable-trace-replay", "--worker-extension-cls=benchmarks.live.speaker.Speaker"


class Recording(NamedTuple):
    tokens: np.ndarray
    """All contexts end to end."""
    inputs: np.ndarray
    outputs: np.ndarray
    """Both are places in `tokens`."""
    starts: np.ndarray
    """The middle of each context, in a shuffled order."""


@cache
def recording():
    with np.load(TOKENS) as file:
        tokens, (contexts, _, kinds, lengths) = file["tokens"], file["spans"].T
    # The tiny model has 4,096 ids. The commonest tokens get one each, and the rare ones, 5% of the
    # text, share a quarter of them. Id 0 would end a response.
    ranks = (-np.bincount(tokens)).argsort(kind="stable").argsort() + 1
    own = VOCABULARY * 3 // 4
    ids = np.where(ranks < own, ranks, own + ranks % (VOCABULARY - own)).astype(np.int16)
    is_output, sizes = (kinds > 0).repeat(lengths), np.bincount(contexts, lengths).astype(int)
    starts = np.random.default_rng(0).permutation(sizes.cumsum() - sizes // 2)
    return Recording(ids[tokens], np.flatnonzero(~is_output), np.flatnonzero(is_output), starts)


class Prompt(list):
    """A round's prompt, and in `answer` what the model must say to it."""

    answer: list[int]


class RecordedContext(Context):
    """A conversation of the load's sizes, filled from a recorded one.

    Each answer is the next stretch of the recorded output. The first prompt ends in the recorded
    text before that, and each later one adds the latest recorded input. The load's inputs are far
    shorter than the recorded ones, so much of the text that an answer copied is not in its prompt.
    """

    def __init__(self, system_tokens, run_id, replay):
        super().__init__(system_tokens, run_id, replay)
        _, _, outputs, starts = recording()
        self._num_said = outputs.searchsorted(starts[replay % len(starts)])

    def advance(self, step):
        tokens, inputs, outputs, _ = recording()
        is_anew = not self.tokens or step.after_compaction
        kept = (self._system if is_anew else self.tokens)[: step.prompt_tokens]
        num_new = super().advance(step)
        said = outputs.take(self._num_said + np.arange(step.output_tokens), mode="wrap")
        self._num_said += step.output_tokens
        back = np.arange(len(kept) - step.prompt_tokens, 0)
        added = said[0] + back if is_anew else inputs[inputs.searchsorted(said[0]) + back]
        self.tokens = Prompt(kept + tokens[added].tolist())
        self.tokens.answer = tokens[said].tolist()
        return num_new


class DictatingClient(Client):
    async def complete(self, model, session, prompt, *args):
        self._extras = self._extras | {"vllm_xargs": {"say": prompt.answer}}
        said = await super().complete(model, session, prompt, *args)
        assert said == prompt.answer, "The model did not say the recorded tokens."
        return said


async def run_bench(*args, **kwargs):
    """`coda bench`, with the recorded tokens."""
    recording()
    with patch.multiple(live, Context=RecordedContext, Client=DictatingClient):
        return await live.run_bench(*args, **kwargs)
