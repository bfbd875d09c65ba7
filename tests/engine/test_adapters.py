"""When two engines may share the KV of a LoRA adapter."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from coda.engine.kv.adapters import Adapters


@contextmanager
def engine():
    adapters = Adapters()
    adapters.install()
    try:
        yield
    finally:
        adapters.uninstall()


def request(adapter):
    init_none_hash(sha256)
    params, hasher = SamplingParams(max_tokens=99), get_request_block_hasher(4, sha256)
    return Request("id", [1] * 8, params, None, lora_request=adapter, block_hasher=hasher)


def hashes(adapter):
    return request(adapter).block_hashes


def load(adapter):
    EngineCore.add_lora(SimpleNamespace(model_executor=SimpleNamespace(add_lora=bool)), adapter)


def in_a_new_engine(adapter):
    with engine():
        return hashes(adapter)


@pytest.fixture
def adapter(tmp_path):
    (tmp_path / "adapter_model.safetensors").write_text("first")
    return LoRARequest("name", 1, str(tmp_path))


@pytest.fixture
def retrain(tmp_path):
    return lambda: (tmp_path / "adapter_model.safetensors").write_text("the second")


def test_the_same_files_are_shared_and_others_are_not(adapter, retrain):
    before = in_a_new_engine(adapter)
    assert in_a_new_engine(LoRARequest("name", 2, adapter.lora_path)) == before
    retrain()
    assert not set(in_a_new_engine(adapter)) & set(before)


def test_the_base_models_hashes_are_vllms_own():
    assert in_a_new_engine(None) == hashes(None)


def test_files_that_change_after_loading_are_shared_with_nobody_until_reloaded(adapter, retrain):
    old = in_a_new_engine(adapter)
    with engine():
        load(adapter)
        retrain()
        uncertain, again = hashes(adapter), hashes(adapter)
        load(LoRARequest("name", 1, adapter.lora_path, load_inplace=True))
        reloaded = hashes(adapter)
    new = in_a_new_engine(adapter)
    assert uncertain == again not in (old, new)
    assert reloaded == new


def test_a_running_request_keeps_the_version_that_it_arrived_under(adapter, retrain):
    with engine():
        first, second = request(adapter), request(adapter)
        first.append_output_token_ids([2] * 4)
        retrain()
        second.append_output_token_ids([2] * 4)
    assert first.block_hashes == second.block_hashes and len(first.block_hashes) == 3


def test_an_adapter_from_a_hub_stays_private():
    adapter = LoRARequest("name", 1, "someone/adapter")
    with engine():
        first, second = hashes(adapter), hashes(adapter)
    assert first == second != in_a_new_engine(adapter)
