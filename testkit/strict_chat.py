"""A tiny model whose chat template has the habits of Qwen 3.5's.

- A system message may only come first, and there is no developer role.
- The tools are listed in the system block, before the instructions.
- Reasoning is dropped from the turns before the user's last message, unless the template is given
  `preserve_thinking`. Tool results do not count as the user's messages.
- The prompt ends inside an open `<think>`, unless `enable_thinking` is false.
- Tool calls are written in the form that vLLM's `qwen3_coder` parser reads.
"""

import json
from pathlib import Path

from testkit import tiny_model

TEMPLATE = Path(__file__).with_suffix(".jinja")
PARSER_FLAGS = (
    "--enable-auto-tool-choice",
    "--tool-call-parser=qwen3_coder",
    "--reasoning-parser=qwen3",
)
_SPECIAL = ["<|im_end|>", "<|im_start|>"]
_TAGS = [f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")]


def write(folder: Path, *, max_tokens: int = 8192) -> Path:
    """The model of `tiny_model`, with this template and one token for each byte of text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tiny_model.write(folder, max_tokens=max_tokens)
    names = [*_SPECIAL, *_TAGS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    names += [f"w{i}" for i in range(len(names), tiny_model.VOCABULARY)]  # Only ever generated.
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.add_tokens(_TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    about = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _SPECIAL[0],
        "chat_template": TEMPLATE.read_text(),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(about))
    return folder
