"""`coda flags`."""

import json
import shlex
from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, Option

from coda.cli.engine_flags import PolicyFlags, SloFlags, Switches, TierFlags, named_model
from coda.cli.groups import with_groups
from coda.cli.settings_file import SettingsPath
from coda.errors import UserError
from coda.settings import parse_size


@with_groups
def flags(
    *,
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[MODEL] [VLLM FLAGS]...", help="Yours, which Coda's must suit."),
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print a JSON list of words, as for a container's `args`.")
    ] = False,
    chosen: PolicyFlags,
    tiers: TierFlags,
    slo: SloFlags,
    switches: Switches,
    settings_file: SettingsPath = None,
) -> None:
    """Print the flags that add Coda to a `vllm serve`. It has a DRAM tier only with --dram."""
    from coda.engine.start import additions, drafters, own_flags

    own = own_flags.read(arguments or ())
    if own.get("scheduler_cls"):
        raise UserError("Coda is vLLM's scheduler class, and these flags name one already.")
    dram_bytes = parse_size(tiers.dram or "0")  # The host that will serve may be another.
    limits = tiers.disk_limits(dram_bytes)
    sizes = additions.TierSizes(None, dram_bytes, tiers.disk, *limits, remote=tiers.remote_kv)
    settings = chosen.settings(slo, switches)
    drafter = drafters.for_other_host(named_model(arguments)[0], own, settings)
    settings = replace(settings, drafter=drafter["method"] if drafter else None)
    added = additions.additions(own, settings, sizes)
    added |= {"speculative_config": drafter} if drafter else {}
    if any(name.startswith("additional_config.") for name in own):
        # vLLM lets flags of this form replace a whole `--additional-config`, wherever it stands.
        added["additional_config.coda"] = added.pop("additional_config")["coda"]
    words = [_word(name, value) for name, value in added.items()]
    print(json.dumps(words) if as_json else shlex.join(words))


def _word(name: str, value: Any) -> str:
    flag = f"--{name.replace('_', '-')}"
    if value is True:
        return flag
    return f"{flag}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
