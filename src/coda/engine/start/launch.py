"""Starts official vLLM with Coda's parts named in its configuration."""

import os
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from coda import wire
from coda.engine import plugins
from coda.engine.compat import support
from coda.engine.log import logger
from coda.engine.start import additions, drafters, models, own_flags
from coda.engine.start.additions import TierSizes
from coda.errors import UserError
from coda.settings import Attention, WorkerSettings, format_size

LOOPBACK = "127.0.0.1"
LONGEST_THAT_FITS = -1
"""As `--max-model-len`: the model's whole context window, or as much as the KV cache holds."""
STOCK = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")


def serve(
    model: str | None,
    flags: Sequence[str],
    settings: WorkerSettings,
    tiers: TierSizes,
    default_model: str,
) -> None:
    args = arguments(model, flags, settings, tiers, default_model)
    _log_default_host(own_flags.read(flags))
    drafters.add_to(args)
    if getattr(args.kv_transfer_config, "engine_id", None) == tiers.engine_id:
        has_disk = tiers.disk and "disk" not in support.off()
        disk = f" and {format_size(tiers.disk_bytes)} in {tiers.disk}" if has_disk else ""
        logger.info("KV is also kept in %s of DRAM%s.", format_size(tiers.dram_bytes), disk)
    elif not (tiers.dram_bytes or args.kv_transfer_config or args.kv_offloading_size):
        logger.info("There is no DRAM tier: KV that leaves the GPU is recomputed. See --dram.")
    if not args.tool_call_parser:
        logger.warning(
            "No tool parser is known for this model. Agents need "
            "--enable-auto-tool-choice --tool-call-parser NAME."
        )
    from vllm.entrypoints.cli.serve import ServeSubcommand

    command = ServeSubcommand()
    command.validate(args)
    command.cmd(args)


def become_stock(model: str | None, flags: Sequence[str]) -> NoReturn:
    """Replace this process with a plain `vllm serve`. It keeps the address, key and tool parser
    that Coda would have set, because the gateway and the agents rely on them.
    """
    own, command = own_flags.read(flags), [*STOCK, *([model] if model else []), *flags]
    _log_default_host(own)
    command += [] if "host" in own else [f"--host={LOOPBACK}"]
    if "max_model_len" not in own and plugins.NVIDIA_DEVICE.exists():
        command.append(f"--max-model-len={LONGEST_THAT_FITS}")
    command.append(f"--middleware={additions.FRONT}")
    for name, value in _parsers(model or "", own).items():
        command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.execv(sys.executable, command)


def arguments(
    model: str | None,
    flags: Sequence[str],
    settings: WorkerSettings,
    tiers: TierSizes,
    default_model: str = models.CPU_DEFAULT,
) -> Namespace:
    """Parse `vllm serve MODEL FLAGS` and add Coda's settings. The user's own flags win."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    from vllm import envs
    from vllm.platforms import current_platform

    if current_platform.is_unspecified() and plugins.CPU_PLUGIN not in (envs.VLLM_PLUGINS or ()):
        if envs.VLLM_PLUGINS is None:
            raise UserError("vLLM cannot use this host's GPU. Check the driver with nvidia-smi.")
        raise UserError(
            f"vLLM finds no GPU, and VLLM_PLUGINS leaves out Coda's CPU platform. "
            f"Add {plugins.CPU_PLUGIN} to it."
        )
    args, own = _parse(model, flags, default_model), own_flags.read(flags)
    if envs.VLLM_USE_RUST_FRONTEND or args.grpc:
        raise UserError(
            "Coda needs vLLM's Python HTTP server: no --grpc or VLLM_USE_RUST_FRONTEND."
        )
    key, api_keys = os.environ.get(wire.WORKER_KEY_VARIABLE), args.api_key or [envs.VLLM_API_KEY]
    if key and any(api_keys) and key not in api_keys:
        raise UserError(
            f"No request can bear both {wire.WORKER_KEY_VARIABLE} and another --api-key. "
            "Make them equal, or drop one."
        )
    if "cache_aware_admission_threshold" in own:
        threshold = args.cache_aware_admission_threshold
        settings = replace(
            settings, policy=settings.policy.override(cache_aware_threshold=threshold)
        )

    if "dram" in support.off():
        tiers = replace(tiers, dram_bytes=0)
    added = additions.additions(own | vars(args), settings, tiers)
    if args.max_model_len is None and not current_platform.is_cpu():
        args.max_model_len = LONGEST_THAT_FITS
    args.middleware = [*args.middleware, added.pop("middleware")]
    if not current_platform.is_cuda():  # Any other platform picks its own worker class.
        added.pop("worker_cls", None)
    if "additional_config" in added:
        added["additional_config"] = _AdditionalConfig(added["additional_config"])
    if "kv_transfer_config" in added:
        added["kv_transfer_config"] = transfer_config(tiers)
    vars(args).update(added | _parsers(args.model, vars(args)), host=args.host or LOOPBACK)
    return args


def transfer_config(tiers: TierSizes) -> Any:
    from vllm.config import KVTransferConfig

    return KVTransferConfig(**additions.transfer_fields(tiers))


class _AdditionalConfig(dict[str, Any]):
    """Keeps Coda's settings, except the attention plan, out of vLLM's compile cache key."""

    def compile_factors(self) -> dict[str, Any]:
        plan = additions.read_settings(self["coda"]).policy.attention
        return {**self, "coda": plan is not Attention.WHOLE and plan.value}


def _log_default_host(own: Mapping[str, Any]) -> None:
    if "host" not in own and "uds" not in own:
        logger.info("Listening on %s only. --host 0.0.0.0 listens as `vllm serve` does.", LOOPBACK)


def _parsers(model: str, own: Mapping[str, Any]) -> dict[str, Any]:
    if own.get("tool_call_parser") or not (known := models.parsers(model)):
        return {}
    chosen = {"enable_auto_tool_choice": True, "tool_call_parser": known.tools}
    if known.reasoning and not own.get("reasoning_parser"):
        chosen["reasoning_parser"] = known.reasoning
    return chosen


def _parse(model: str | None, flags: Sequence[str], default: str) -> Namespace:
    """Without `model`, vLLM looks for one among the flags, and failing that gets `default`."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise UserError(f"vLLM refuses these flags: {message}. See `vllm serve --help`.")

    cli_env_setup()
    parser = Parser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    try:
        args: Namespace = parser.parse_args(["serve", model or default, *flags])
    except UserError:
        if model:
            raise
        args = parser.parse_args(["serve", *flags])
    args.model = args.model_tag
    return args
