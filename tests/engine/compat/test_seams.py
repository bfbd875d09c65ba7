"""The record of seams cannot fall behind the code."""

import ast
from collections import deque
from concurrent.futures import Future

import pytest

from coda.engine.compat import seams
from coda.engine.compat.parts import PARTS
from scripts import record_seams
from scripts.record_seams import ENGINE, defined_names, on_self

SOURCES = {
    ".".join(file.relative_to(ENGINE).with_suffix("").parts): ast.parse(file.read_bytes())
    for file in ENGINE.rglob("*.py")
}
PACKAGE = [ast.parse(file.read_bytes()) for file in ENGINE.parent.rglob("*.py")]
OUR_NAMES = set().union(*map(defined_names, PACKAGE))
OUR_CLASSES = {
    node.name for tree in PACKAGE for node in tree.body if isinstance(node, ast.ClassDef)
}
# The CPU platform, the tools and start-up have nothing to step aside for.
WITHOUT_FALLBACK = (
    *("cpu.", "attention.cpu", "compat.attention_scales", "compat.absent_gpu"),
    *(
        "virtual.",
        "audit.",
        "start.",
        "profiler",
        "attention.profiler",
        "plugins",
    ),  # Tools, and start-up.
)
NOT_VLLMS = {"_replace", "_fields", "_asdict", "_sleep", "_C"}  # Named tuples, and torch.
NOT_VLLMS |= {"_reorder_linear_weight", "_linear_pointwise"}
STANDARD = {name for kind in (dict, list, set, str, deque, Future) for name in dir(kind)}
STANDARD |= {"cache", "sleep", "compile", "tensor"}  # From functools, asyncio, re and torch.
STANDARD |= {"is_encoder_decoder"}  # From the model's configuration, which is public.


def test_the_record_is_what_the_code_uses():
    assert seams.RECORD.read_text() == record_seams.record(), "Run python -m scripts.record_seams"
    assert not any(seams.faults().values())


def test_each_module_that_imports_vllm_belongs_to_a_part():
    owned = {unit.partition(":")[0] for part in PARTS.values() for unit in part.code.split()}
    for module, tree in SOURCES.items():
        imports = [n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
        if any(ast.unparse(node).split()[1].startswith("vllm") for node in imports):
            assert module in owned or module.startswith(WITHOUT_FALLBACK), module


@pytest.mark.parametrize("part", PARTS)
def test_a_part_lists_the_class_of_each_member_of_vllm_that_it_uses(part):
    recorded = " ".join(record_seams.seams_of(part).values()).split()
    foreign = record_seams.used_names(part) & record_seams.watched()[1] - OUR_NAMES - STANDARD
    assert foreign - set(recorded) == set()


def test_private_members_are_reached_and_patched_only_in_compat():
    """`scheduler.py` may also call the private methods that it overrides."""
    for module, tree in SOURCES.items():
        if not module.startswith(("compat.", "virtual.")):
            own, nodes = defined_names(tree), list(ast.walk(tree))
            reaches = {
                node.attr
                for node in nodes
                if isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]
                if module != "scheduler" and not (on_self(node) and node.attr in own)
            }
            if not any(
                isinstance(node, ast.ClassDef) and set(map(ast.unparse, node.bases)) & OUR_CLASSES
                for node in nodes
            ):
                assert reaches - NOT_VLLMS == set(), module
            assert reaches - NOT_VLLMS - OUR_NAMES == set(), module
            assert "setattr" not in {node.id for node in nodes if isinstance(node, ast.Name)}, (
                module
            )


@pytest.mark.parametrize(
    ("path", "part"),
    [
        ("vllm.v1.core.block_pool.BlockPool.deprioritize_blocks", "reclaim"),
        ("vllm.v1.core.kv_cache_utils._gen_lora_extra_hash_keys", "lora"),
        ("vllm.v1.kv_offload.config.OffloadAccessMode", "observing"),
        ("vllm.v1.core.sched.scheduler.Scheduler._next_waiting_queue", "scheduler"),
    ],
)
def test_a_name_that_vllm_drops_is_a_fault_of_one_part(monkeypatch, path, part):
    monkeypatch.delattr(path)
    [(name, [fault])] = [(name, found) for name, found in seams.faults().items() if found]
    assert name == part and fault.endswith(f"has no {path.rpartition('.')[2]}")


@pytest.mark.parametrize(
    "path",
    [
        "vllm.v1.kv_offload.tiering.base.JobResult",
        "vllm.v1.kv_offload.cpu.policies.base.ChunkStatus",
        "vllm.lora.request.LoRARequest",
        "vllm.v1.core.kv_cache_utils.get_block_hash",
    ],
)
def test_the_scheduler_is_off_where_a_module_that_it_loads_cannot_be_imported(monkeypatch, path):
    """Each name is imported by another part's module. Left on, the scheduler would not start."""
    monkeypatch.delattr(path)
    assert seams.faults()["scheduler"]


def test_attributes_of_instances_are_recorded_too():
    assert {"_policy", "_mmap_region", "deferred_loads"} < set(
        seams.RECORD.read_text().replace('"', " ").split()
    )
