"""Installing Coda changes nothing until a flag names it."""

import subprocess
import sys
from importlib.metadata import EntryPoint, distribution

import pytest
from vllm import platforms

from coda.engine import plugins
from coda.engine.start import launch
from coda.errors import UserError
from coda.settings import WorkerSettings

CUDA = "vllm.platforms.cuda.CudaPlatform"


def test_vllm_loads_one_entry_point_and_it_imports_nothing_more():
    [entry] = [e for e in distribution("coda-serve").entry_points if e.group.startswith("vllm")]
    assert (entry.group, entry.name) == ("vllm.platform_plugins", plugins.CPU_PLUGIN)
    listing = "print(*sorted(m for m in sys.modules if m.startswith(('coda', 'vllm', 'torch'))))"
    command = [sys.executable, "-c", f"import sys, {entry.module}; {listing}"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert loaded.split() == ["coda", "coda.engine", "coda.engine.plugins"]


def test_on_a_gpu_host_vllm_keeps_its_own_platform(monkeypatch):
    monkeypatch.setitem(platforms.builtin_platform_plugins, "cuda", lambda: CUDA)
    assert platforms.resolve_current_platform_cls_qualname() == CUDA


def test_a_gpu_that_vllm_cannot_use_is_not_replaced_by_the_cpu(monkeypatch, tmp_path):
    monkeypatch.setattr(plugins, "NVIDIA_DEVICE", tmp_path)
    assert plugins.cpu_platform() is None


def test_a_plugin_that_vllm_plugins_leaves_out_is_not_loaded(monkeypatch, tmp_path):
    other = EntryPoint("other", "os:getcwd", "vllm.platform_plugins")
    monkeypatch.setattr(plugins, "entry_points", lambda group: [other])
    monkeypatch.setattr(plugins, "NVIDIA_DEVICE", tmp_path / "absent")
    monkeypatch.setattr(platforms, "builtin_platform_plugins", {})
    assert plugins.cpu_platform() is None
    monkeypatch.setenv("VLLM_PLUGINS", plugins.CPU_PLUGIN)
    assert plugins.cpu_platform().endswith("CodaCpuPlatform")


def test_vllm_plugins_matters_only_where_there_is_no_gpu(monkeypatch):
    def arguments():
        return launch.arguments("model", [], WorkerSettings(), launch.TierSizes("id", 0))

    assert not platforms.current_platform.is_unspecified()
    monkeypatch.setenv("VLLM_PLUGINS", "theirs")
    assert arguments().scheduler_cls == "coda.plugin.Scheduler"
    monkeypatch.setattr(platforms.current_platform, "is_unspecified", lambda: True)
    with pytest.raises(UserError, match="Add coda_cpu to it"):
        arguments()
