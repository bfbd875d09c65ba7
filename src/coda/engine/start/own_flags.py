"""Reads the user's own flags for vLLM, without the 15 seconds that importing vLLM takes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coda.errors import UserError

_SHORT = {
    "-dp": "--data-parallel-size",
    "-dpn": "--data-parallel-rank",
    "-dpe": "--data-parallel-external-lb",
    "-n": "--nnodes",
    "-sc": "--speculative-config",
    "-pp": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
}


def read(flags: Sequence[str]) -> dict[str, Any]:
    """Map names such as `max_model_len` to the flag's first value, or to True if it has none.

    `--a.b=1` counts as `a.b`. The file of `--config` is read too, and the command line wins.
    """
    given: dict[str, Any] = {}
    for word, following in zip(flags, [*flags[1:], "--"], strict=False):
        flag, equals, value = word.partition("=")
        if (flag := _SHORT.get(flag, flag)).startswith("--"):
            has_value = not following.startswith("-")
            given[_name(flag[2:])] = value if equals else following if has_value else True
    if "--config" in flags:  # vLLM ignores `--config=FILE`.
        return _read_file(str(given["config"])) | given
    return given


def _read_file(path: str) -> dict[str, Any]:
    try:
        import yaml  # type: ignore[import-untyped]
    except ImportError:
        raise UserError("Reading vLLM's --config needs PyYAML: pip install pyyaml") from None
    try:
        values = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read --config {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"--config {path} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise UserError(f"--config {path} must be vLLM's YAML file, with lines like `port: 8000`.")
    return {_name(str(key)): value for key, value in values.items()}


def _name(flag: str) -> str:
    return flag.replace("-", "_")
