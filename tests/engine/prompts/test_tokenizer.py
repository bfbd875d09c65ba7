"""The fast tokenizer gives the ids of the model's own, or stays out."""

import json
import sys
import unicodedata
from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.renderers.params import TokenizeParams

from coda import wire
from coda.engine.prompts.front_end import FrontEnd
from coda.engine.prompts.tokenizer import CACHE_VARIABLE, FastTokenizer, Unsuitable
from coda.engine.start.additions import write_settings
from coda.settings import WorkerSettings, preset
from testkit import tokenizer_kinds
from testkit.tokenizer_kinds import ADDED, KINDS, SPECIAL

pytestmark = pytest.mark.needs("prompts")

EDGES = [*SPECIAL, *ADDED, "<|im_", "end|>", "<think", "'s", "'\u017f", "'LL", "\u0301", "\u0338"]
SPACES = [" ", "  ", "\n", "\r\n", "\t", "\u00a0", "\u3000"]
PIECES = st.sampled_from(EDGES) | st.sampled_from(SPACES) | st.text(max_size=12)
PIECES |= st.text("ae1290_(){}'\"/ \nDEF", max_size=30)


@cache
def pair(kind):
    stock = PreTrainedTokenizerFast(tokenizer_object=tokenizer_kinds.build(kind))
    return stock, FastTokenizer(stock)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=60)
@given(pieces=st.lists(PIECES, max_size=14), adds=st.booleans(), is_private=st.booleans())
@example(pieces=["it", "'\u017f", "a"], adds=False, is_private=False)
def test_each_round_of_a_growing_text_has_the_stock_ids(kind, pieces, adds, is_private):
    stock, fast = pair(kind)
    for end in range(len(pieces) + 1):
        text = "".join(pieces[:end])
        ids = fast.encode(text, add_special_tokens=adds, is_private=is_private)
        if "'\u017f" in text:
            assert ids is None
        else:
            assert ids == stock(text, add_special_tokens=adds)["input_ids"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_character_is_split_and_normalized_alike(kind):
    """Planes 2 and 3 hold only ideographs, and the others are unassigned or private."""
    stock, fast = pair(kind)
    points = [*range(0xD800), *range(0xE000, 0x20000), *range(0x20000, sys.maxunicode, 97)]
    for start in range(0, len(points), 512):
        chars = [chr(point) for point in points[start : start + 512] if point != 0x17F]
        text = "".join(f"a{c}!{c}1'{c}a {unicodedata.normalize('NFD', c)}\u0334" for c in chars)
        [expected] = stock.backend_tokenizer.encode_batch_fast([text], add_special_tokens=False)
        assert fast.encode(text, add_special_tokens=False, is_private=True) == expected.ids


def test_a_cache_too_small_for_the_text_changes_no_id_and_keeps_its_size(monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, "1")
    stock = pair("qwen")[0]
    fast = FastTokenizer(stock)
    texts = ["".join(f"line {n}.{i} " * 40 + SPECIAL[1] for i in range(40)) for n in range(30)]
    for text in texts:
        fast.encode(text, add_special_tokens=False, is_private=False)
    for text in (texts[0], texts[-1]):
        assert fast.encode(text, add_special_tokens=False, is_private=False) == stock.encode(text)
    assert 0 < fast.cache_stats()["bytes"] <= 1 << 20


def test_a_byte_that_the_vocabulary_lacks_is_left_to_the_stock_tokenizer():
    definition = json.loads(tokenizer_kinds.build("qwen").to_str())
    model, lacking = definition["model"], "\u0104"  # The byte 4, which SmolLM2 lacks too.
    model["vocab"] = {t.replace(lacking, "unused"): i for t, i in model["vocab"].items()}
    model["merges"] = [merge for merge in model["merges"] if lacking not in merge]
    stock = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(definition)))
    fast = FastTokenizer(stock)
    for text in ("a\x04b", "half of \ud83d"):
        assert fast.encode(text, add_special_tokens=False, is_private=False) is None


def test_a_tokenizer_that_fastokens_cannot_load_or_match_is_refused(tiny_model):
    class Lowering(PreTrainedTokenizerFast):
        def __call__(self, text, **options):
            return super().__call__(text.lower(), **options)

    unigram = Tokenizer(models.Unigram([("a", -1.0)], 0))
    for stock, reason in (
        (AutoTokenizer.from_pretrained(tiny_model), "cannot load"),
        (PreTrainedTokenizerFast(tokenizer_object=unigram), "cannot load"),
        (Lowering(tokenizer_object=tokenizer_kinds.build("qwen")), "other ids"),
    ):
        with pytest.raises(Unsuitable, match=reason):
            FastTokenizer(stock)


async def start(online, name="coda", observe=False):
    given = write_settings(WorkerSettings(preset(name), preset=name, observe=observe))
    config = SimpleNamespace(additional_config={"coda": given})
    engine = SimpleNamespace(vllm_config=config)
    front = FrontEnd(SimpleNamespace(online_renderer=online, engine_client=engine))
    return front, (await front.add_to(wire.Status())).mechanisms["tokenizer"]


def figures(front):
    samples = [sample for family in front.collect() for sample in family.samples]
    return {"".join(sample.labels.values()) or sample.name: sample.value for sample in samples}


async def chat(online, text, **fields):
    request = ChatCompletionRequest(messages=[{"role": "user", "content": text}], **fields)
    return (await online.render_chat(request))[1][0]["prompt_token_ids"]


@pytest.mark.parametrize(
    ("name", "observe", "tokenizer"),
    [("vllm-tuned", False, "fastokens"), ("vllm", False, "stock"), ("coda", True, "stock")],
)
async def test_the_preset_chooses_the_tokenizer(online_renderer, name, observe, tokenizer):
    assert (await start(online_renderer(), name, observe))[1] == tokenizer


async def test_without_fastokens_the_worker_says_so_once(online_renderer, monkeypatch, coda_log):
    monkeypatch.setitem(sys.modules, "fastokens", None)
    online = online_renderer(preserve_thinking=True)
    front, tokenizer = await start(online)
    assert tokenizer == "stock" and figures(front)["coda_worker_fast_tokenizer"] == 0
    [line] = coda_log()
    assert line.startswith("Prompts stay with the model's own tokenizer: fastokens cannot load")
    assert await chat(online, "Hello")


async def test_requests_are_rendered_and_refused_as_in_stock_vllm(online_renderer):
    online = online_renderer()

    async def outcomes():
        with pytest.raises(VLLMValidationError) as too_long:
            await chat(online, "x" * 2500)
        params = TokenizeParams(2000, return_token_offsets=True)
        [located] = await online.renderer.render_cmpl_async([{"prompt": "a b"}], params)
        return [
            str(too_long.value),
            located["prompt_token_offsets"],
            await chat(online, "Gr\u00fc\u00df <|im_end|> \U0001f680"),
            await chat(online, "it'\u017f"),
            await chat(online, "A long question", truncate_prompt_tokens=5),
        ]

    expected = await outcomes()
    front, _ = await start(online)
    assert await outcomes() == expected
    assert (figures(front)["fast"], figures(front)["stock"]) == (2, 3)


async def test_a_salted_prompt_neither_reads_nor_fills_the_cache(online_renderer):
    online = online_renderer()
    front, _ = await start(online)

    async def cache_use(**fields):
        before = figures(front)
        await chat(online, "secret " * 100, **fields)
        return [figures(front)[result] - before[result] > 600 for result in ("hit", "miss")]

    assert await cache_use(cache_salt="a") == [False, False]
    assert await cache_use() == [False, True]
    assert await cache_use() == [True, False]
    assert await cache_use(cache_salt="a") == [False, False]
