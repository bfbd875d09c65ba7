"""Writes `engine/compat/seams.json` from Coda's source: `python -m scripts.record_seams`.

Run it on the tested vLLM. A part's seams are what its code imports from vLLM, and each attribute,
override or patch in it that one of its vLLM classes has. A test fails while the record is stale.
"""

import ast
import json
from collections import defaultdict
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

import vllm

from coda.engine.compat import seams
from coda.engine.compat.parts import COMMON, PARTS

ENGINE = seams.RECORD.parents[1]
VLLM = Path(vllm.__file__).parent
WATCHED = (
    "config/vllm.py v1/request.py v1/outputs.py v1/kv_cache_interface.py v1/metrics/stats.py "
    "v1/core/**/*.py v1/engine/core*.py v1/worker/worker_base.py v1/attention/backend.py "
    "v1/attention/backends/triton_attn.py v1/kv_offload/*.py v1/kv_offload/cpu/**/*.py "
    "v1/kv_offload/tiering/*.py distributed/kv_transfer/kv_connector/v1/offloading_connector.py "
    "distributed/kv_transfer/kv_connector/v1/offloading/*.py"
)
"""The files of vLLM whose objects Coda handles."""
_OFFLOADING = "vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler"
_SUFFIX = "vllm.v1.worker.gpu.spec_decode.suffix"
PATHS = {
    "GroupOffloadConfig": f"{_OFFLOADING}:GroupOffloadConfig",
    "SchedulerOffloadConfig": f"{_OFFLOADING}:SchedulerOffloadConfig",
    "AsyncLLM": "vllm.v1.engine.async_llm:AsyncLLM",
    "AttentionGroup": "vllm.v1.worker.utils:AttentionGroup",
    "BaseHfRenderer": "vllm.renderers.hf:BaseHfRenderer",
    "OnlineRenderer": "vllm.renderers.online_renderer:OnlineRenderer",
    "TokenizeParams": "vllm.renderers.params:TokenizeParams",
    "LoRARequest": "vllm.lora.request:LoRARequest",
    "ParallelConfig": "vllm.config:ParallelConfig",
    "ModelConfig": "vllm.config:ModelConfig",
    "SamplingParams": "vllm.sampling_params:SamplingParams",
    "InputBatch": "vllm.v1.worker.gpu.input_batch:InputBatch",
    "MambaHybridModelState": "vllm.v1.worker.cpu.model_states.mamba_hybrid:MambaHybridModelState",
    "BeamSearchParams": "vllm.sampling_params:BeamSearchParams",
    "SuffixSpeculator": f"{_SUFFIX}.speculator:SuffixSpeculator",
    "SuffixSpeculatorConfig": f"{_SUFFIX}.config:SuffixSpeculatorConfig",
}
"""Classes outside `WATCHED`, and those that more releases have under another path."""


@cache
def watched():
    """The path of each module and class in `WATCHED` by its name, and all their members' names."""
    paths, members = dict(PATHS), set()
    for file in (file for pattern in WATCHED.split() for file in sorted(VLLM.glob(pattern))):
        module = ".".join(file.relative_to(VLLM.parent).with_suffix("").parts)
        paths.setdefault(file.stem, module)
        for kind in ast.parse(file.read_bytes()).body:
            if isinstance(kind, ast.ClassDef):
                paths.setdefault(kind.name, f"{module}:{kind.name}")
                members |= defined_names(kind)
    return paths, members


def defined_names(tree):
    """The functions, class fields and attributes of `self` that a piece of code defines."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.ClassDef):
            names |= {field.target.id for field in node.body if isinstance(field, ast.AnnAssign)}
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and on_self(node):
            names.add(node.attr)
    return names


def on_self(attribute):
    return getattr(attribute.value, "id", None) == "self"


def code_of(name):
    """The part's top-level statements."""
    claimed = {unit for part in PARTS.values() for unit in part.code.split() if ":" in unit}
    for unit in PARTS[name].code.split():
        module, _, function = unit.partition(":")
        for node in ast.parse((ENGINE / f"{module.replace('.', '/')}.py").read_bytes()).body:
            own = f"{module}:{getattr(node, 'name', '')}"
            is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
            if own == unit if function else not (own in claimed or is_for_types):
                yield node


def nodes_of(name):
    return (node for statement in code_of(name) for node in ast.walk(statement))


def imports_on_loading(module, seen):
    """The `from` imports that loading this module of `coda.engine` runs, in any part's code."""
    file = ENGINE / f"{module.removeprefix('coda.engine.').replace('.', '/')}.py"
    if module.startswith("coda.engine.") and module not in seen and file.exists():
        seen.add(module)
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.ImportFrom):
                yield node
                for other in (node.module, *(f"{node.module}.{a.name}" for a in node.names)):
                    yield from imports_on_loading(other, seen)


def used_names(name):
    """The attributes that the part uses, and those that it patches."""
    names, ours = set(), set().union(*map(defined_names, code_of(name)))
    for node in nodes_of(name):
        if isinstance(node, ast.Attribute):
            is_ours = ast.unparse(node.value).endswith("view") or (
                on_self(node) and node.attr in ours
            )
            names |= set() if is_ours or ast.unparse(node.value) == "super()" else {node.attr}
        elif isinstance(node, ast.Call) and "patch" in ast.unparse(node.func):
            names |= {keyword.arg for keyword in node.keywords if keyword.arg}
    return {name for name in names if not name.startswith("__")}


def seams_of(name):
    found = defaultdict(set)
    candidates = {
        watched()[0][kind]: used_names(name) for kind in f"{COMMON} {PARTS[name].classes}".split()
    }
    # The scheduler loads most other parts' modules, also while those parts are off.
    loaded = imports_on_loading("coda.engine.scheduler", set()) if name == "scheduler" else ()
    for node in (*nodes_of(name), *loaded):
        if isinstance(node, ast.ClassDef):  # Its methods may override those of a base of vLLM's.
            for path in filter(None, (watched()[0].get(ast.unparse(b)) for b in node.bases)):
                candidates[path] = used_names(name) | defined_names(node) - {"__init__"}
        elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vllm":
            for alias in node.names:
                is_module = (
                    VLLM.parent / node.module.replace(".", "/") / f"{alias.name}.py"
                ).exists()
                path = f"{node.module}.{alias.name}" if is_module else node.module
                found[path] |= set() if is_module else {alias.name}
    for path, names in candidates.items():
        if names := {used for used in names if seams.has(resolve_name(path), used)}:
            found[path] |= names
    return {path: " ".join(sorted(found[path])) for path in sorted(found)}


def record():
    return json.dumps({name: seams_of(name) for name in PARTS}, indent=2) + "\n"


if __name__ == "__main__":
    seams.RECORD.write_text(record())
