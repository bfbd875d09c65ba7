"""Starts official vLLM with Coda's parts named in its configuration."""

import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from coda.engine import models
from coda.engine.log import logger
from coda.errors import UserError
from coda.policy.admission import FRONTIER
from coda.settings import Admission, WorkerSettings, format_size

_THRESHOLD_FLAG = "--cache-aware-admission-threshold"


@dataclass(frozen=True, slots=True)
class TierSizes:
    engine_id: str
    """Names this worker's files in shared memory."""
    dram_bytes: int
    disk: Path | None = None
    disk_bytes: int = 0


def serve(model: str, flags: Sequence[str], settings: WorkerSettings, tiers: TierSizes) -> None:
    args = arguments(model, flags, settings, tiers)
    if tiers.dram_bytes:
        disk = f" and {format_size(tiers.disk_bytes)} in {tiers.disk}" if tiers.disk else ""
        logger.info("KV is also kept in %s of DRAM%s.", format_size(tiers.dram_bytes), disk)
    else:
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


def arguments(
    model: str, flags: Sequence[str], settings: WorkerSettings, tiers: TierSizes
) -> Namespace:
    """`vllm serve MODEL FLAGS`, plus Coda. What the user's flags say is kept."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    from vllm import envs
    from vllm.platforms import current_platform

    args = _parse(model, flags)
    if args.scheduler_cls is not None:
        raise UserError("Coda is vLLM's scheduler class. Leave out --scheduler-cls.")
    if args.data_parallel_size > 1:
        raise UserError("Use `coda serve --workers N` in place of --data-parallel-size.")
    if envs.VLLM_USE_RUST_FRONTEND or args.grpc:
        raise UserError(
            "Coda needs vLLM's Python HTTP server: no --grpc or VLLM_USE_RUST_FRONTEND."
        )
    args.scheduler_cls = "coda.engine.scheduler.create"
    args.additional_config = {**args.additional_config, "coda": msgspec.to_builtins(settings)}
    args.middleware = [*args.middleware, "coda.engine.front.WorkerFront"]
    args.host = args.host or "127.0.0.1"
    args.disable_uvicorn_access_log = True  # The gateway polls several times a second.
    args.enable_prompt_tokens_details = True
    if settings.policy.admission is Admission.CACHE_AWARE:
        args.cache_aware_admission_window = args.cache_aware_admission_window or FRONTIER
        if not any(flag.replace("_", "-").startswith(_THRESHOLD_FLAG) for flag in flags):
            args.cache_aware_admission_threshold = settings.policy.cache_aware_threshold
    if current_platform.is_cuda() and args.worker_cls == "auto":
        args.worker_cls = "coda.engine.attention.gpu_worker.GpuWorker"
    if not args.tool_call_parser and (known := models.parsers(model)):
        args.enable_auto_tool_choice, args.tool_call_parser = True, known.tools
        args.reasoning_parser = args.reasoning_parser or known.reasoning or ""
    if tiers.dram_bytes:
        if args.kv_transfer_config or args.kv_offloading_size:
            raise UserError("Coda's tiers are vLLM's KV connector. To use your own, add --dram 0.")
        if args.nnodes > 1:
            raise UserError(
                "The DRAM tier needs a worker on one host. With --nnodes, add --dram 0."
            )
        if current_platform.is_cuda() and _expands_segments():
            raise UserError(
                "vLLM cannot copy KV to DRAM with expandable_segments:True. "
                "Take it out of PYTORCH_CUDA_ALLOC_CONF, or add --dram 0."
            )
        args.kv_transfer_config = transfer_config(tiers)
    return args


def transfer_config(tiers: TierSizes) -> Any:
    from vllm.config import KVTransferConfig

    module = "coda.engine.tiers.secondary"
    secondary: list[dict[str, object]] = [{"type": "PeerTier", "module_path": module}]
    if tiers.disk is not None:
        place = {"directory": str(tiers.disk), "max_bytes": tiers.disk_bytes}
        secondary.append({"type": "DiskTier", "module_path": module, **place})
    return KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_role="kv_both",
        engine_id=tiers.engine_id,
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={
            "spec_name": "CodaTieringSpec",
            "spec_module_path": "coda.engine.tiers.spec",
            "cpu_bytes_to_use": tiers.dram_bytes,
            "offload_prompt_only": False,
            "eviction_policy": "DramOrder",
            "cache_policy_module_path": "coda.engine.tiers.dram",
            "secondary_tiers": secondary,
        },
    )


def _expands_segments() -> bool:
    return "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")


def _parse(model: str, flags: Sequence[str]) -> Namespace:
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise UserError(f"vLLM refuses these flags: {message}. See `vllm serve --help`.")

    cli_env_setup()
    parser = Parser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    args: Namespace = parser.parse_args(["serve", model, *flags])
    args.model = model
    return args
