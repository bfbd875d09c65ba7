"""The workers that `coda serve` would start on each host, as far as Coda decides before vLLM."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from coda.cli.main import app
from coda.engine.start import checkpoint, models, own_flags
from coda.fleet import host, local, shared_memory
from tests.cards import cards

LARGE, SMALL = models.GPU_DEFAULT, models.SMALL_GPU_DEFAULT


@pytest.fixture
def large_host(monkeypatch):
    """2 TiB of memory, half of it shared."""
    monkeypatch.setattr(shared_memory, "available_memory", lambda: 2 << 40)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 40))


@pytest.fixture
def serve(monkeypatch, tmp_path, large_host):
    def run(card, count, *words):
        cards.plug_in(monkeypatch, tmp_path, card, count)
        started = []
        monkeypatch.setattr(models, "check_exists", lambda model: None)
        monkeypatch.setattr(local, "LocalWorker", record)
        monkeypatch.setattr(
            host, "run", lambda fleet, _, port, *__: (started.extend(fleet.workers), port.close())
        )
        said = CliRunner().invoke(app, ["serve", *words, "--port=0"], catch_exceptions=False).stderr
        return started, said

    def record(name, command, share, *_, **__):
        flags = own_flags.read([*command, *share.flags])
        return SimpleNamespace(
            model=command[command.index("worker") + 1],
            tensor=int(flags.get("tensor_parallel_size", 1)),
            dram_gib=int(flags["dram"]) >> 30,
            gpus=share.environment.get("CUDA_VISIBLE_DEVICES"),
            log_path="",
        )

    return run


@pytest.mark.parametrize(
    ("card", "count", "words", "model", "tensor", "dram_gib"),
    [
        ("RTX4090", 1, [], SMALL, 1, 35),
        ("RTX5090", 1, [], SMALL, 1, 49),
        ("RTX4090", 2, [], SMALL, 1, 35),
        ("RTX4090", 2, ["--workers=1"], LARGE, 2, 32),
        ("RTX4090", 2, ["--tensor-parallel-size=2"], LARGE, 2, 32),
        ("A100-40", 1, [], LARGE, 1, 32),
        ("L40S", 1, [], LARGE, 1, 32),
        ("L40S", 1, ["--gpu-memory-utilization=0.5"], SMALL, 1, 36),
        ("A100-80", 8, [], LARGE, 1, 89),
        ("A100-80", 8, ["--workers=2"], LARGE, 2, 236),
        ("A100-80", 8, ["--workers=4", "--dram=1TiB"], LARGE, 2, 256),
        ("A100-80", 8, ["--workers=2", "--enable-expert-parallel"], LARGE, 4, 460),
        ("A100-80", 1, ["--kv-cache-memory-bytes=20G"], LARGE, 1, 40),
        ("H100", 8, ["--workers=2"], LARGE, 4, 460),
        ("H200", 1, [], LARGE, 1, 200),
        ("B200", 1, [], LARGE, 1, 271),
    ],
)
def test_the_defaults_suit_the_gpus(serve, card, count, words, model, tensor, dram_gib):
    workers, _ = serve(card, count, *words)
    assert {(w.model, w.tensor, w.dram_gib) for w in workers} == {(model, tensor, dram_gib)}


def test_idle_gpus_a_smaller_model_and_a_doubtful_size_are_announced(serve):
    workers, said = serve("A100-80", 8, "--workers=2")
    assert [worker.gpus for worker in workers] == ["0,1", "2,3"]
    assert "--workers 4 would use the rest" in said
    assert "may refuse --tensor-parallel-size 4" in serve("A100-80", 8, "-tp", "4")[1]
    assert f"{LARGE}, needs 40 GB" in serve("RTX4090", 1)[1]


def test_a_named_model_is_sized_by_its_own_files(serve, tmp_path):
    model = cards.write_model(tmp_path / "model", {"num_attention_heads": 28})
    index = {"metadata": {"total_size": 200 << 30}}
    (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps(index))
    [worker], _ = serve("A100-80", 8, model, "--workers=1")
    assert (worker.tensor, worker.dram_gib) == (4, 188)


def test_a_size_in_vllms_config_file_is_kept(serve, tmp_path):
    (tmp_path / "vllm.yaml").write_text("tensor-parallel-size: 2")
    workers, _ = serve("H100", 8, "--workers=2", "--config", str(tmp_path / "vllm.yaml"))
    assert [(worker.tensor, worker.gpus) for worker in workers] == [(2, "0,1"), (2, "2,3")]


AWQ = {"quant_method": "awq", "group_size": 128}
COMPRESSED = {"config_groups": {"group_0": {"weights": {"block_structure": [128, 128]}}}}


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        *((config, [1, 2, 4, 8]) for config in ({}, {"num_attention_heads": "many"})),
        ({"num_attention_heads": 24, "num_key_value_heads": 6}, [1, 2]),
        ({"text_config": {"linear_num_key_heads": 4}}, [1, 2, 4]),
        ({"intermediate_size": 29568, "quantization_config": AWQ}, [1]),
        ({"intermediate_size": 29568, "quantization_config": {"group_size": -1}}, [1, 2, 4, 8]),
        ({"moe_intermediate_size": 768, "quantization_config": COMPRESSED}, [1, 2]),
        (cards.CONFIGS[SMALL], [1, 2, 4]),
    ],
)
def test_a_gpu_gets_whole_heads_and_whole_quantization_blocks(config, sizes):
    loads_on = checkpoint.Checkpoint(config).loads_on
    assert [n for n in (1, 2, 4, 8) if loads_on(n, has_fp8=True, is_expert_parallel=False)] == sizes


@pytest.mark.parametrize("text", ["", "[]", "7", '{"metadata": 3', '{"metadata": 3}', "[" * 10**5])
def test_a_damaged_checkpoint_is_left_for_vllm_to_report(tmp_path, text):
    for name in ("config.json", "model.safetensors.index.json"):
        (tmp_path / name).write_text(text)
    found = checkpoint.read(str(tmp_path), {})
    assert found.weight_bytes == 0 and found.loads_on(8, has_fp8=False, is_expert_parallel=False)


def test_a_ray_node_sizes_its_dram_and_leaves_the_threads_to_vllm(
    monkeypatch, tmp_path, large_host
):
    from coda.fleet import ray_keeper

    cards.plug_in(monkeypatch, tmp_path, "A100-80", 8, mask="3")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # As Ray does for an actor with no CPU.
    monkeypatch.setattr(ray_keeper.ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    tell = "import os; exit('coda: threads ' + os.environ.get('OMP_NUM_THREADS', 'unset'))"
    launch = ray_keeper.Launch(
        arguments=["-c", tell], weight_bytes=30 << 30, key="", admin_environment={}, log_prefix=""
    )
    keeper = ray_keeper.Keeper()
    assert asyncio.run(keeper.dram_budget(launch, True, 4)) == 400 << 30
    with pytest.raises(Exception, match="threads unset"):
        asyncio.run(keeper.start("worker", launch, [], threads=0))


def test_ninja_is_found_without_an_activated_environment():
    script = "import atexit, shutil; atexit.register(lambda: print(shutil.which('ninja')))\n"
    script += "from coda.cli.main import main; main()"
    command, bare = [sys.executable, "-c", script, "--help"], os.environ | {"PATH": "/nowhere"}
    assert subprocess.check_output(command, env=bare, text=True).endswith("/ninja\n")
