"""A dry start: vLLM configures a model, builds its layers and plans its KV cache, without weights.

That needs vLLM's CUDA platform over a stand-in GPU, so it runs in a process of its own, which
`python -m` of this module starts. Requests and answers are pickled over that process's pipes.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache

from coda.costs.gpu import Gpu
from coda.costs.model import ModelShape
from coda.costs.setup import KvLayout
from coda.errors import UserError


@dataclass(frozen=True, slots=True, kw_only=True)
class Start:
    """One worker's flags."""

    model: str
    """A folder with a `config.json`, or a name on the hub."""
    num_gpus: int
    is_expert_parallel: bool
    kv_cache_dtype: str
    block_size: int
    drafter: str | None = None
    num_drafts: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Started:
    """Shapes are one GPU's."""

    shard: ModelShape
    mtp: ModelShape | None
    backend: str
    max_model_len: int
    """The model's own, unless the KV cache holds no context that long."""
    max_num_batched_tokens: int
    max_num_seqs: int
    num_copies: int
    """Of a block in DRAM: one for each GPU, but one in all where each GPU holds the same KV."""
    hash_tokens: int
    num_blocks: int
    block_bytes: int
    """With all its copies, as are the layout's bytes."""
    layout: KvLayout


@dataclass(frozen=True, slots=True)
class Refused:
    reason: str
    missing_bytes: int = 0
    """On each GPU, if the cause is that the weights leave no room."""
    weight_bytes: int = 0


class DryStarter:
    """The process for one kind of GPU. It imports vLLM at once, and ends when its parent does."""

    def __init__(self, gpu: Gpu) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )
        self._answers: dict[Start, Started | Refused] = {}
        self._send(gpu)

    def start(self, start: Start) -> Started | Refused:
        assert self._process.stdout
        if start not in self._answers:
            try:
                self._send(start)
                self._answers[start] = pickle.load(self._process.stdout)
            except (EOFError, BrokenPipeError):
                starter.cache_clear()
                self._log.seek(0)
                last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise UserError(
                    f"vLLM ended with status {self._process.wait()} as it built the model: {last}"
                ) from None
        return self._answers[start]

    def _send(self, message: object) -> None:
        assert self._process.stdin
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()


@cache
def starter(gpu: Gpu) -> DryStarter:
    return DryStarter(gpu)


def _serve() -> None:
    from coda.engine.compat import absent_gpu

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # vLLM logs to stdout.
    absent_gpu.install(gpu := pickle.load(sys.stdin.buffer))
    from coda.engine.virtual.weightless import start_weightless

    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        pickle.dump(start_weightless(pickle.load(sys.stdin.buffer), gpu), answers)
        answers.flush()
    os._exit(0)  # Unloading torch takes seconds.


if __name__ == "__main__":
    _serve()
