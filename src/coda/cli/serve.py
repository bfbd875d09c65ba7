"""`coda serve`."""

import json
import logging
import os
import secrets
import shlex
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from coda.cli import gpu_sizing
from coda.cli.engine_flags import (
    ModelAndFlags,
    PolicyFlags,
    SloFlags,
    Switches,
    TierFlags,
    as_flags,
    choose_model,
)
from coda.cli.gateway import GatewayFlags, LogFormat
from coda.cli.groups import with_groups
from coda.cli.settings_file import SettingsPath
from coda.engine.start import checkpoint, own_flags
from coda.engine.start.models import CPU_DEFAULT, GPU_DEFAULT, SMALL_GPU_DEFAULT
from coda.errors import UserError
from coda.fleet import MAX_WORKERS
from coda.settings import home, parse_size
from coda.wire import ADMIN_KEY_VARIABLE

if TYPE_CHECKING:
    from coda.fleet.host import Fleet
    from coda.gateway.server import Gateway

WORKER_ARGUMENTS = ["-m", "coda.cli", "worker"]


@dataclass(frozen=True, kw_only=True)
class _WorkerOptions:
    """The options for the workers, whether they run on this host or on Ray."""

    arguments: list[str] | None
    num_workers: int | None
    policy: str
    tiers: TierFlags
    coda_flags: list[str]
    key: str
    admin_environment: dict[str, str]
    port: int
    verbose: bool
    say: Callable[[str], None]

    def choose_model(self, *, has_gpu: bool, num_workers: int | None) -> tuple[str, list[str]]:
        model, flags = choose_model(
            self.arguments, has_gpu=has_gpu, any_vllm=True, num_workers=num_workers
        )
        _refuse_other_listeners(flags)
        return model, flags

    def disk_flags(self) -> list[str]:
        """Each worker gets the whole limits, because a host's workers share the folder's count."""
        return as_flags(replace(self.tiers, dram=None))

    def say_starting(self, model: str, place: str) -> None:
        caveat = " This model is for trying Coda out: it is too small to drive an agent."
        caveat *= model == CPU_DEFAULT
        if model == SMALL_GPU_DEFAULT and model not in (self.arguments or ()):
            caveat = f" The usual default, {GPU_DEFAULT}, needs 40 GB of GPU memory a worker."
        self.say(f"Starting {model} on {place}, policy {self.policy}.{caveat}")


@with_groups
def serve(
    *,
    arguments: ModelAndFlags = None,
    workers: Annotated[
        int | None,
        Option(min=1, max=MAX_WORKERS, help="Divide the GPUs, or the cores, among this many."),
    ] = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Run the workers on Ray: HOST:PORT, auto, or local."),
    ] = None,
    chosen: PolicyFlags,
    tiers: TierFlags,
    verbose: Annotated[bool, Option("--verbose", help="Show vLLM's log too.")] = False,
    front: GatewayFlags,
    slo: SloFlags,
    switches: Switches,
    settings_file: SettingsPath = None,
) -> None:
    """Serve a model to coding agents: vLLM workers, and a gateway at one URL."""
    from coda.fleet import host, ray_start
    from coda.gateway.port import bind

    key = secrets.token_urlsafe(32)
    config = replace(front.config(switches.apply(chosen.policy).routing, slo), worker_key=key)
    listener = bind(config)  # Before the slow start, so that a port in use is reported at once.
    if front.history is None:  # By port, like the logs: two services of a host stay apart.
        path = home() / "history" / f"{config.port}.sqlite"
        config = replace(config, history=replace(config.history, path=path))
    coda_flags = [*as_flags(slo, switches), f"--policy={chosen.policy}"]
    coda_flags += ["--observe"] if chosen.observe else []
    coda_flags += [f"--profile={chosen.profile}"] if chosen.profile else []

    front.start_logging(logging.WARNING)
    logger = logging.getLogger("coda.fleet")
    logger.setLevel(logging.INFO)
    is_json = front.log_format is LogFormat.JSON
    options = _WorkerOptions(
        arguments=arguments,
        num_workers=workers,
        policy=chosen.policy,
        tiers=tiers,
        coda_flags=coda_flags,
        key=key,
        admin_environment={ADMIN_KEY_VARIABLE: config.admin_key} if config.admin_key else {},
        port=listener.getsockname()[1],
        verbose=verbose,
        say=logger.info if is_json else say_on_stderr,
    )

    def on_ready(gateway: "Gateway") -> None:
        if is_json:
            options.say(f"Coda is serving at {gateway.url}")
        else:
            _announce(gateway)

    with nullcontext() if ray is None else ray_start.connected(ray):
        fleet = (
            _local_fleet(options) if ray is None else _ray_fleet(options, ray == ray_start.EMBEDDED)
        )
        host.run(fleet, config, listener, on_ready)


def _local_fleet(options: _WorkerOptions) -> "Fleet":
    from coda.fleet import devices, host, local

    gpus = devices.gpus()
    dram_bytes, _ = options.tiers.sizes(has_gpu=bool(gpus))
    model, flags = options.choose_model(has_gpu=bool(gpus), num_workers=options.num_workers)
    if gpus:
        shares = gpu_sizing.divide(model, flags, options.num_workers, options.say)
        if options.tiers.dram is None:
            kv_bytes = gpu_sizing.kv_bytes(model, flags, shares[0])
            dram_bytes = devices.default_dram(dram_bytes, kv_bytes, len(shares))
    elif options.num_workers is None:
        shares = [devices.Share()]
    else:
        shares = devices.divide_cores(options.num_workers, sorted(os.sched_getaffinity(0)))
    command = [sys.executable, *WORKER_ARGUMENTS, model, *flags, *options.coda_flags]
    command += [f"--dram={dram_bytes // len(shares)}", *options.disk_flags()]
    logs = local.log_folder()
    workers = [
        local.LocalWorker(
            f"worker {i}",
            command,
            replace(share, environment=share.environment | options.admin_environment),
            options.key,
            logs / f"{options.port}-worker-{i}.log",
            options.say,
            options.verbose,
        )
        for i, share in enumerate(shares)
    ]
    place = "the GPU" if gpus else "the CPU"
    if len(gpus) > 1:
        place = f"{len(shares)} worker{'s' * (len(shares) > 1)} ({len(gpus)} GPUs are visible)"
    options.say_starting(model, place)
    options.say(f"vLLM's log: {workers[0].log_path}")
    return host.LocalFleet(workers)


def _ray_fleet(options: _WorkerOptions, is_embedded: bool) -> "Fleet":
    from coda.fleet import ray_fleet, ray_keeper

    dram_bytes = None if options.tiers.dram is None else parse_size(options.tiers.dram)
    options.tiers.disk_limits(1 if dram_bytes is None else dram_bytes)  # Each node checks the rest.
    need = ray_fleet.need_of(gpu_sizing.with_config_file(options.arguments or []))
    num_workers = options.num_workers or 1
    model, flags = options.choose_model(has_gpu=need.is_gpu, num_workers=None)
    if is_embedded and num_workers > (room := ray_fleet.room_for(need)):
        raise UserError(
            f"This machine has room for {room} of the {num_workers} workers, at {need} each. "
            f"Lower --workers or {'--tensor-parallel-size' if need.is_gpu else 'OMP_NUM_THREADS'}."
        )
    launch = ray_keeper.Launch(
        arguments=[*WORKER_ARGUMENTS, model, *flags, *options.coda_flags],
        disk_flags=options.disk_flags(),
        dram_bytes=dram_bytes,
        weight_bytes=need.is_gpu and checkpoint.read(model, own_flags.read(flags)).weight_bytes,
        key=options.key,
        admin_environment=options.admin_environment,
        log_prefix=str(options.port),
        verbose=options.verbose,
    )
    options.say_starting(model, f"Ray, {num_workers} worker{'s' * (num_workers > 1)} of {need}")
    return ray_fleet.RayFleet(launch, need, num_workers, options.say)


def _refuse_other_listeners(flags: list[str]) -> None:
    """Refuse the flags under which the gateway could not reach a worker."""
    for flag in flags:
        if flag.replace("_", "-").startswith(("--ssl-", "--uds", "--headless")):
            raise UserError(
                f"{flag.partition('=')[0]} would hide the workers from the gateway. "
                "For TLS, use --tls-cert and --tls-key."
            )
    if os.environ.get("VLLM_API_KEY"):
        raise UserError("The gateway checks keys. Set CODA_API_KEY in place of VLLM_API_KEY.")


def _announce(gateway: "Gateway") -> None:
    url, model = gateway.url, next(iter(gateway.models.names), None)
    messages = [{"role": "user", "content": "Write a haiku about caches."}]
    body = json.dumps({"model": model, "messages": messages, "max_tokens": 48})
    key = ' -H "Authorization: Bearer $CODA_API_KEY"' if gateway.config.has_keys else ""
    window = next((card.get("max_model_len") for card in gateway.models.cards()), None)
    print(
        f"\nCoda is serving at {url}\n\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(body)}\n\n"
        f"The context window: {window} tokens\n"
        f"The dashboard: {url}/dashboard\n"
        f"To connect an agent: coda connect claude --url {url}   (or codex, opencode)",
        flush=True,
    )


def say_on_stderr(line: str) -> None:
    with suppress(OSError):  # A full disk or a closed pipe must not end the workers' supervision.
        print(line, file=sys.stderr, flush=True)
