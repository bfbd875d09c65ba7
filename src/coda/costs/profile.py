"""A profile is the file that holds the measured costs of one model, device and set of flags."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from coda.costs.attention import AttentionProfile
from coda.costs.curve import Curve
from coda.costs.decode import DecodeCosts, DraftingCosts
from coda.costs.setup import Capacity
from coda.costs.state import PrefillCosts
from coda.errors import UserError
from coda.files import write_whole

FORMAT = "coda-profile"
VERSION = 2
"""Version 1 has the same fields. It records less of the configuration, and its `relative_time` is
of attention alone, in steps that only decode."""
MAX_BYTES = 16 << 20
_UNSET = "the default"


@dataclass(frozen=True, slots=True)
class DraftProfile:
    """Decode steps with the drafter that Coda chose. The rest of a profile is measured without."""

    method: str
    num_drafts: int
    decode: DraftingCosts


@dataclass(frozen=True, slots=True, kw_only=True)
class Profile:
    format: str = FORMAT
    version: int = VERSION
    configuration: dict[str, str]
    """The facts that the costs depend on. The profile is valid only where all of them are equal."""
    prefill: PrefillCosts
    restore: Curve | None = None
    """None if measured with no DRAM tier."""
    load: Curve | None = None
    """None if measured with no disk tier."""
    attention: AttentionProfile | None = None
    decode: DecodeCosts
    drafts: DraftProfile | None = None
    """None if measured without one of Coda's drafters."""
    capacity: Capacity
    """The sizes of the engine that was measured, so that the simulator can imitate it."""

    @property
    def decode_with_drafts(self) -> DecodeCosts:
        """`decode`, with the costs of drafts too if those were measured."""
        return self.drafts.decode if self.drafts else self.decode

    def differences(self, configuration: Mapping[str, str]) -> list[str]:
        names = sorted({*configuration, *self.configuration})
        pairs = (
            (n, configuration.get(n, _UNSET), self.configuration.get(n, _UNSET)) for n in names
        )
        return [f"{name} is {now}, not {then}" for name, now, then in pairs if now != then]


class _Header(msgspec.Struct):
    format: str
    version: int


def stored_path(directory: Path, configuration: Mapping[str, str], version: int = VERSION) -> Path:
    """Each version has its own name, so that an older Coda still finds a file that it can read."""
    digest = hashlib.sha256(msgspec.json.encode(configuration, order="sorted")).hexdigest()
    model = re.sub(r"[^\w.-]", "_", Path(configuration["model"]).name)[:80]
    return directory / f"{model}-{digest[:12]}{f'.v{version}' * (version > 1)}.json"


def read(path: Path) -> Profile:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
        text = data.decode("utf-8-sig")
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT or header.version < 1:
            raise ValueError("it is not a Coda profile")
        if header.version > VERSION:
            raise UserError(f"The profile {path} has version {header.version}. Upgrade Coda.")
        return msgspec.json.decode(text, type=Profile)
    except OSError as error:
        raise UserError(f"Cannot read the profile {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise UserError(
            f"The profile {path} is damaged: {error}. Delete it, or run `coda profile` again."
        ) from None


def write(profile: Profile, path: Path) -> None:
    with suppress(OSError):  # The write then reports it.
        path.parent.mkdir(parents=True, exist_ok=True)
    fields = msgspec.to_builtins(profile)
    if profile.drafts is None:  # The file is then the same as before profiles had drafts.
        del fields["drafts"]
    write_whole(path, msgspec.json.format(msgspec.json.encode(fields)) + b"\n")
