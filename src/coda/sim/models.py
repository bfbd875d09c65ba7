"""Setups for any model that vLLM can configure, from its configuration alone."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from coda.costs.gpu import Gpu
from coda.costs.model import ModelShape
from coda.costs.setup import Capacity, Setup
from coda.engine.start.drafters import LAYERS_PER_HEAD_DRAFT
from coda.engine.start.models import check_exists
from coda.engine.virtual.dry_start import Refused, Start, Started, starter
from coda.errors import UserError
from coda.policy.drafts import HEAD_DRAFTS, head_drafts
from coda.settings import Policy, Speculation, format_size
from coda.sim import GPUS_PER_HOST
from coda.sim.batch import import_engine
from coda.sim.estimates import BLOCK_SIZE, DISK_BYTES_PER_GPU, DRAM_BYTES_PER_GPU, Deployment

MAX_CONFIG_BYTES = 16 << 20
_OTHER_FILES = "hf_quant_config.json", "preprocessor_config.json", "processor_config.json"
"""What vLLM may read beside a `config.json`."""


class DoesNotStart(UserError):
    """vLLM would not start the model on these GPUs. It may on others, or on more."""


class DoesNotFit(DoesNotStart):
    """Its weights leave no room, and would leave less on fewer GPUs."""


@dataclass(frozen=True, slots=True)
class Model:
    """A model on a kind of GPU."""

    name: str
    """As the user gave it: a name on the hub, a folder, or a configuration's file."""
    gpu: Gpu
    kv_cache_dtype: str = "auto"

    def setup(self, num_gpus: int, policy: Policy) -> Setup:
        """One worker on `num_gpus`. Its memory depends on the policy's drafter."""
        start, started = self._start(num_gpus)
        if policy.speculation is not Speculation.OFF:
            start, started = self._with_drafter(start, started, policy)
        capacity = Capacity(
            block_size=started.hash_tokens,
            kv_bytes_per_token=(token_bytes := -(-started.block_bytes // started.hash_tokens)),
            gpu_bytes=started.num_blocks * started.hash_tokens * token_bytes,
            dram_bytes=num_gpus * DRAM_BYTES_PER_GPU,
            disk_bytes=num_gpus * DISK_BYTES_PER_GPU,
            max_model_len=started.max_model_len,
            max_num_batched_tokens=started.max_num_batched_tokens,
            max_num_seqs=started.max_num_seqs,
        )
        major, is_fp8 = int(self.gpu.compute_capability), self.kv_cache_dtype != "auto"
        deployment = Deployment(
            model=_locate(self.name).served,
            shard=started.shard,
            mtp=started.mtp,
            gpu=self.gpu,
            num_gpus=num_gpus,
            num_copies=started.num_copies,
            is_expert_parallel=start.is_expert_parallel,
            has_fa2=started.backend == "FLASH_ATTN" and major not in (9, 10),
        )
        flags = f"--block-size={BLOCK_SIZE}", *[f"--kv-cache-dtype={self.kv_cache_dtype}"] * is_fp8
        name = (
            f"{self.name} on {num_gpus} x {self.gpu.name}"
            + f" with {self.kv_cache_dtype} KV" * is_fp8
        )
        return replace(deployment.setup(name, capacity, flags), layout=started.layout)

    def shape(self) -> ModelShape:
        """As vLLM builds it for one GPU."""
        return self._start(1)[1].shard

    def setups(self, sizes: Sequence[int], policy: Policy) -> Iterator[Setup]:
        """For each of these tensor-parallel sizes that starts, largest first. One must start."""
        errors, has_started = [], False
        for size in sorted(sizes, reverse=True):
            try:
                yield self.setup(size, policy)
                has_started = True
            except DoesNotStart as error:
                errors.append(error)
                if isinstance(error, DoesNotFit):
                    break
        if not has_started:
            raise errors[0]

    def _start(self, num_gpus: int) -> tuple[Start, Started]:
        """Experts are split by tensor, unless vLLM can only spread them whole."""
        start = Start(
            model=_locate(self.name).source,
            num_gpus=num_gpus,
            is_expert_parallel=False,
            kv_cache_dtype=self.kv_cache_dtype,
            block_size=BLOCK_SIZE,
        )
        dry_starter = starter(self.gpu)
        import_engine()  # Meanwhile the other process imports vLLM too.
        answer = dry_starter.start(start)
        if isinstance(answer, Refused) and not answer.weight_bytes and num_gpus > 1:
            spread = replace(start, is_expert_parallel=True)
            other = dry_starter.start(spread)
            if isinstance(other, Started) or other.weight_bytes:
                start, answer = spread, other
        if isinstance(answer, Refused):
            raise self._error(start, answer)
        return start, answer

    def _with_drafter(self, start: Start, plain: Started, policy: Policy) -> tuple[Start, Started]:
        """As `coda serve` chooses: the model's MTP head if vLLM can run one, or else suffixes."""
        most, asked = policy.drafts.max_drafts, policy.speculation
        is_deep = plain.shard.num_layers >= LAYERS_PER_HEAD_DRAFT * HEAD_DRAFTS
        if asked is Speculation.MTP or (asked is Speculation.AUTO and is_deep):
            head = replace(start, drafter="mtp", num_drafts=head_drafts(policy.drafts))
            if isinstance(answer := starter(self.gpu).start(head), Started):
                return head, answer
            if asked is Speculation.MTP:
                raise UserError(f"--speculation mtp cannot work. {self._error(head, answer)}")
        if not plain.shard.num_recurrent_layers:  # Only those keep more memory for drafts.
            return start, plain
        suffix = replace(start, drafter="suffix", num_drafts=most)
        if isinstance(answer := starter(self.gpu).start(suffix), Refused):
            raise self._error(suffix, answer)
        return suffix, answer

    def _error(self, start: Start, refused: Refused) -> DoesNotStart:
        where = f"{start.num_gpus} x {self.gpu.name}"
        if not refused.weight_bytes:
            reason = refused.reason.replace(start.model, self.name)
            return DoesNotStart(f"vLLM cannot start {self.name} on {where}: {reason}.")
        more = "more GPUs to a worker, " * (start.num_gpus < GPUS_PER_HOST)
        sizes = refused.weight_bytes, self.gpu.memory_bytes, refused.missing_bytes
        weights, memory, missing = map(format_size, sizes)
        return DoesNotFit(
            f"{self.name} does not fit on {where}. Its weights take {weights} of each GPU's "
            f"{memory}, and to run it needs {missing} more on each. "
            f"Use {more}larger GPUs or a quantized checkpoint."
        )


@dataclass(frozen=True, slots=True)
class _Place:
    source: str
    """What vLLM reads the configuration from."""
    served: str
    """What `coda serve` would be given."""
    copy: tempfile.TemporaryDirectory[str] | None = None


def _locate(name: str) -> _Place:
    """vLLM reads only a folder's `config.json`, and none with a byte order mark. It gets a copy."""
    if not os.path.exists(name):  # noqa: PTH110 (false for a name too long to look up)
        if name.endswith(".json"):
            raise UserError(f"There is no configuration file {name[:200]!r}. Check the path.")
        return _on_hub(name)
    path = Path(name, "config.json") if Path(name).is_dir() else Path(name)
    config, prefix = _read_config(path), path.name.removesuffix("config.json")
    others = ((name, path.with_name(prefix + name)) for name in _OTHER_FILES)
    links = tuple((name, other.resolve()) for name, other in others if other.is_file())
    return _copied("MODEL" if prefix else str(path.parent), config, links)


@cache
def _on_hub(name: str) -> _Place:
    check_exists(name)
    return _Place(name, name)


@cache
def _copied(served: str, config: str, links: tuple[tuple[str, Path], ...]) -> _Place:
    copy = tempfile.TemporaryDirectory(prefix="coda-model-")
    Path(copy.name, "config.json").write_text(config)
    for name, target in links:
        Path(copy.name, name).symlink_to(target)
    return _Place(copy.name, served, copy)


def _read_config(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise ValueError(f"it is over {MAX_CONFIG_BYTES >> 20} MiB")
        if not isinstance(config := json.loads(data), dict):
            raise ValueError("it is not a JSON object")
        if not config.get("architectures"):
            raise ValueError('it names no "architectures", as a model\'s config.json does')
        return json.dumps(config)
    except OSError as error:
        raise UserError(f"Cannot read the configuration {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"The configuration {path} is broken: {error}.") from None
