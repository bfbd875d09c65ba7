"""Which Coda and which vLLM are installed. Imports neither torch nor vLLM."""

import re
from functools import cache
from importlib import metadata

from coda.errors import UserError

TESTED_VLLM = "0.35.0"


@cache
def coda() -> str:
    return metadata.version("coda-serve")


def vllm() -> str:
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise UserError(
            "This command needs vLLM. In Coda's folder, run: pip install '.[vllm]'"
        ) from None


def is_tested() -> bool:
    """Any build of the release will do, such as `+cu130`."""
    return vllm().partition("+")[0] == TESTED_VLLM


def mismatch() -> str | None:
    """Says so if vLLM is neither the tested release nor one of its patch releases."""
    series = re.escape(TESTED_VLLM.rpartition(".")[0])
    if re.fullmatch(rf"{series}\.\d+(\.post\d+)?(\+.*)?", vllm()):
        return None
    return f"Coda {coda()} is tested with vLLM {TESTED_VLLM}, and {vllm()} is installed"
