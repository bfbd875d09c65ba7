"""Which Coda and which vLLM are installed. Imports neither torch nor vLLM."""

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


def mismatch() -> str | None:
    """Why Coda must keep out of the installed vLLM, if it must. Any build of a release will do."""
    if (installed := vllm()).partition("+")[0] == TESTED_VLLM:
        return None
    return f"Coda {coda()} is tested with vLLM {TESTED_VLLM}, and {installed} is installed"
