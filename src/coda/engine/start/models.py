"""What Coda knows about models by name. Imports no vLLM, so that a mistake is reported at once."""

import re
from pathlib import Path
from typing import NamedTuple

from coda.errors import UserError

GPU_DEFAULT = "Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8"
SMALL_GPU_DEFAULT = "Qwen/Qwen3-4B-Instruct-2507-FP8"
CPU_DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Parsers(NamedTuple):
    """The names of vLLM's tool call parser and reasoning parser."""

    tools: str
    reasoning: str | None = None


PARSERS = {
    r"qwen3[-_.]coder": Parsers("qwen3_coder"),
    r"qwen3\.[5-9]": Parsers("qwen3_coder", "qwen3"),
    r"deepseek-r1": None,  # Its distillations are named after other families.
    r"qwen3.*instruct|qwen2\.5|hermes|smollm": Parsers("hermes"),
    r"qwen3": Parsers("hermes", "qwen3"),
    r"gpt-oss": Parsers("openai"),
    r"glm-?(4\.7|5)": Parsers("glm47", "glm45"),
    r"glm-?4\.[56]": Parsers("glm45", "glm45"),
    r"kimi-k2-instruct": Parsers("kimi_k2"),
    r"kimi-k2": Parsers("kimi_k2", "kimi_k2"),
    r"minimax-m2": Parsers("minimax_m2", "minimax_m2"),
    r"deepseek-v4(?![.\d])": Parsers("deepseek_v4", "deepseek_v4"),
    r"deepseek-v3\.2": Parsers("deepseek_v32", "deepseek_v3"),
    r"deepseek-v3\.1": Parsers("deepseek_v31", "deepseek_v3"),
    r"devstral|codestral|mistral": Parsers("mistral"),
    r"seed-oss": Parsers("seed_oss", "seed_oss"),
    r"llama-?3\.[1-3]": Parsers("llama3_json"),
}
"""The first pattern found in the model's name or path wins."""


def parsers(model: str) -> Parsers | None:
    return next((p for pattern, p in PARSERS.items() if re.search(pattern, model.lower())), None)


def check_exists(model: str) -> None:
    """Refuse a model that certainly cannot be had. In any doubt, leave the verdict to vLLM."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RemoteEntryNotFoundError

    if Path(model).exists() or ":" in model:
        return
    try:
        if try_to_load_from_cache(model, "config.json") or constants.HF_HUB_OFFLINE:
            return
        get_hf_file_metadata(hf_hub_url(model, "config.json"), timeout=10)
    except GatedRepoError:
        raise UserError(
            f"The model {model!r} is gated. Accept its terms on huggingface.co, and set HF_TOKEN."
        ) from None
    except RemoteEntryNotFoundError:
        return
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403, 404):
            raise UserError(
                f"There is no model {model!r}, as a folder or on huggingface.co. "
                "Check the name; a private model needs HF_TOKEN."
            ) from None
    except ValueError:
        raise UserError(f"There is no model folder {model!r}. Check the path.") from None
    except Exception:  # No network, most likely.
        return
