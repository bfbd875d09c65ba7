"""Small tokenizers that split and normalize text as several families of models do."""

import json
from functools import cache
from pathlib import Path

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MARKS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_PATTERNS = {
    "qwen": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_MARKS}|{_SPACES}",
    "llama": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_MARKS}|{_SPACES}",
    "gpt-oss": (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
        rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
    ),
}
BYTE_LEVEL = (*_PATTERNS, "smollm")
KINDS = (*BYTE_LEVEL, "gemma")
SPECIAL = ["<|im_start|>", "<|im_end|>"]
ADDED = ["<think>", "</think>", "<think>x", "<trim>"]


def split_like(tokenizer: Tokenizer, kind: str) -> None:
    if kind == "gemma":
        tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        return
    if kind == "smollm":
        first = pre_tokenizers.Digits(individual_digits=True)
    else:
        first = pre_tokenizers.Split(Regex(_PATTERNS[kind]), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "smollm")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if kind == "qwen":
        tokenizer.normalizer = normalizers.NFC()


def build(kind: str) -> Tokenizer:
    """Its merges cross the boundaries of words, so a wrong split changes the ids."""
    is_bytes = kind in BYTE_LEVEL
    vocabulary, merges = _trained(is_bytes)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=not is_bytes))
    split_like(tokenizer, kind)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ADDED[:-1]])
    tokenizer.add_tokens([AddedToken(ADDED[-1], lstrip=True, rstrip=True, normalized=False)])
    if kind in ("llama", "gemma"):
        start = [(SPECIAL[0], tokenizer.token_to_id(SPECIAL[0]))]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{SPECIAL[0]} $A", special_tokens=start
        )
    return tokenizer


@cache
def _trained(is_bytes: bool) -> tuple[dict[str, int], list[tuple[str, str]]]:
    tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    lines = Path(json.decoder.__file__).read_text().splitlines(keepends=True)
    if is_bytes:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
    tokenizer.train_from_iterator(
        lines, trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    )
    model = json.loads(tokenizer.to_str())["model"]
    vocabulary, merges = model["vocab"], [tuple(pair) for pair in model["merges"]]
    if not is_bytes:
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        return vocabulary, merges
    for probe in "a1!'":  # Each of these merges with any byte beside it in the same word.
        for pair in (pair for byte in sorted(alphabet) for pair in ((probe, byte), (byte, probe))):
            if "".join(pair) not in vocabulary:
                vocabulary["".join(pair)] = len(vocabulary)
                merges.append(pair)
    return vocabulary, merges
