"""LoRA adapters: whose KV may be shared."""

import hashlib
import uuid
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from vllm.lora.request import LoRARequest
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request

from coda.engine.compat.patches import Patches


class Adapters:
    """Puts the version of an adapter's files into its requests' block hashes.

    vLLM hashes a name and a path, which another worker, or this one after a restart, may find other
    weights under. An adapter's KV is shared while its files are those that this engine loaded. If
    they change, or are not local, nobody knows which weights run, and the KV stays private.

    Relies on `_gen_lora_extra_hash_keys`, and on an adapter being loaded only by
    `EngineCore.add_lora` or for a request.
    """

    def __init__(self) -> None:
        self._loaded: dict[int, tuple[str | None, str]] = {}  # By id: its files, and its version.
        self._by_request: WeakKeyDictionary[Request, str] = WeakKeyDictionary()
        self._patches = Patches()

    def version(self, adapter: LoRARequest, *, is_reloading: bool = False) -> str:
        files, known = _files(adapter.lora_path), self._loaded.get(adapter.lora_int_id)
        if known is None or is_reloading:
            known = files, files or uuid.uuid4().hex
        elif known[0] != files:
            known = files, uuid.uuid4().hex
        self._loaded[adapter.lora_int_id] = known
        return known[1]

    def install(self) -> None:
        from vllm.v1.engine.core import EngineCore

        add_lora = EngineCore.add_lora

        def note_and_add(core: Any, lora_request: LoRARequest) -> Any:
            self.version(lora_request)
            files = _files(lora_request.lora_path)
            was_added = add_lora(core, lora_request)
            if lora_request.load_inplace and files == _files(lora_request.lora_path):
                self.version(lora_request, is_reloading=True)
            return was_added

        self._patches.set(EngineCore, add_lora=note_and_add)
        self._patches.set(kv_cache_utils, _gen_lora_extra_hash_keys=self._hash_keys)

    def uninstall(self) -> None:
        self._patches.undo()

    def _hash_keys(self, request: Request) -> list[tuple[str, str, str]]:
        """Called for each block. A request keeps the version that it arrived under."""
        if (adapter := request.lora_request) is None:
            return []
        if request not in self._by_request:
            self._by_request[request] = self.version(adapter)
        return [("lora", adapter.lora_name, f"{adapter.lora_path}@{self._by_request[request]}")]


def _files(path: str) -> str | None:
    """A digest that changes when a file in the folder does. None if the folder is not local."""
    try:
        files = sorted(Path(path).expanduser().iterdir())
        stats = [(file.name, file.stat()) for file in files if file.is_file()]
    except (OSError, RuntimeError, ValueError):
        return None
    facts = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    return hashlib.sha256(repr(facts).encode()).hexdigest()
