"""Checks the installed vLLM for the names that each part of Coda uses.

Run as a module, it prints what each part lacks as JSON.
"""

import dis
import inspect
import json
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

RECORD = Path(__file__).with_name("seams.json")
"""By part, then by vLLM's module or `module:Class`: the names that the part uses there."""
_CUDA = "vllm.platforms.cuda"
"""It loads only beside NVIDIA's driver, and no part uses it elsewhere."""


def faults() -> dict[str, list[str]]:
    """By part. A part whose seams all hold has none."""
    return {
        part: [fault for path, names in owners.items() for fault in _missing(path, names.split())]
        for part, owners in json.loads(RECORD.read_bytes()).items()
    }


def has(owner: Any, name: str) -> bool:
    return hasattr(owner, name) or any(name in _fields(k) for k in getattr(owner, "__mro__", ()))


@cache
def _fields(kind: type) -> set[str]:
    """The attributes of an instance: those that the class declares, or that its methods set."""
    methods = (
        inspect.unwrap(member) for member in vars(kind).values() if inspect.isfunction(member)
    )
    steps = (
        step
        for method in filter(inspect.isfunction, methods)
        for step in dis.get_instructions(method)
    )
    return {*inspect.get_annotations(kind), *(s.argval for s in steps if s.opname == "STORE_ATTR")}


def _missing(path: str, names: list[str]) -> list[str]:
    try:
        if path == _CUDA and not resolve_name("vllm.platforms:current_platform").is_cuda():
            return []
        owner = resolve_name(path if ":" in path else f"{path}:")
    except Exception as error:
        return [f"{path} cannot be loaded ({type(error).__name__})"]
    return [f"{path} has no {name}" for name in names if not has(owner, name)]


if __name__ == "__main__":
    print(json.dumps(faults()))
