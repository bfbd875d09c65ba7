"""`coda gateway`, and the gateway's flags, which `coda serve` shares."""

from pathlib import Path
from typing import Annotated

import typer

from coda.errors import UserError
from coda.gateway.config import GatewayConfig, Limits, Timing
from coda.settings import DEFAULT_PRESET, PRESETS, Routing, parse_size, preset
from coda.wire import WORKER_KEY_VARIABLE

API_KEY_VARIABLE = "CODA_API_KEY"
DEFAULTS = GatewayConfig()

Host = Annotated[str, typer.Option("--host", help="The address to listen on.")]
Port = Annotated[int, typer.Option("--port", min=0, max=65535, help="The port to listen on.")]
RoutingSwitch = Annotated[
    Routing | None, typer.Option("--routing", help="Route this way, whatever the policy says.")
]
ApiKeys = Annotated[
    list[str] | None,
    typer.Option(
        "--api-key",
        envvar=API_KEY_VARIABLE,
        metavar="KEY",
        help="A key that clients must send. Repeat it to give each user their own.",
    ),
]
ApiKeyFile = Annotated[
    Path | None,
    typer.Option("--api-key-file", help="A file of keys, one a line. # begins a comment line."),
]
AllowPublic = Annotated[
    bool,
    typer.Option(
        "--allow-public-without-key", help="Listen beyond this machine although no key is set."
    ),
]
MaxRequests = Annotated[
    int | None,
    typer.Option(
        "--max-requests",
        min=1,
        help=f"Requests open at once; more get 429.  [default: {DEFAULTS.limits.max_requests}]",
    ),
]
MaxBodySize = Annotated[
    str | None,
    typer.Option(
        "--max-body-size", metavar="SIZE", help="The largest request body.  [default: 32MiB]"
    ),
]
StallTimeout = Annotated[
    float | None,
    typer.Option(
        "--stall-timeout",
        min=1,
        metavar="SECONDS",
        help="Take out a worker that has requests and makes no progress for this long.  "
        f"[default: {DEFAULTS.timing.stall_timeout_s:g}]",
    ),
]
DrainTimeout = Annotated[
    float | None,
    typer.Option(
        "--drain-timeout",
        min=0,
        metavar="SECONDS",
        help="On shutdown, let open requests run for this long.  "
        f"[default: {DEFAULTS.timing.drain_timeout_s:g}]",
    ),
]


def gateway_config(
    *,
    host: str,
    port: int,
    routing: Routing,
    api_keys: list[str] | None = None,
    api_key_file: Path | None = None,
    allow_public_without_key: bool = False,
    max_requests: int | None = None,
    max_body_size: str | None = None,
    stall_timeout: float | None = None,
    drain_timeout: float | None = None,
) -> GatewayConfig:
    """The configuration that the flags describe, as yet without workers."""
    limits, timing = DEFAULTS.limits, DEFAULTS.timing
    max_body_bytes = limits.max_body_bytes if max_body_size is None else parse_size(max_body_size)
    if max_body_bytes < 1:
        raise UserError("--max-body-size would refuse every request. Give a size like 32MiB.")
    return GatewayConfig(
        host=host,
        port=port,
        routing=routing,
        api_keys=[*(api_keys or ()), *(_read_keys(api_key_file) if api_key_file else ())],
        allow_public_without_key=allow_public_without_key,
        limits=Limits(
            max_requests=max_requests or limits.max_requests, max_body_bytes=max_body_bytes
        ),
        timing=Timing(
            stall_timeout_s=stall_timeout or timing.stall_timeout_s,
            drain_timeout_s=timing.drain_timeout_s if drain_timeout is None else drain_timeout,
        ),
    )


def _read_keys(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check --api-key-file.") from None
    keys = [key for line in lines if (key := line.strip()) and not key.startswith("#")]
    if not keys:
        raise UserError(f"{path} holds no key. Write one on each line.")
    return keys


def gateway(
    workers: Annotated[
        list[str],
        typer.Option("--worker", metavar="URL", help="A worker's address. Repeat it for each."),
    ],
    host: Host = DEFAULTS.host,
    port: Port = DEFAULTS.port,
    policy: Annotated[
        str, typer.Option(help=f"Route as this preset does: {', '.join(PRESETS)}.")
    ] = DEFAULT_PRESET,
    routing: RoutingSwitch = None,
    api_keys: ApiKeys = None,
    api_key_file: ApiKeyFile = None,
    allow_public_without_key: AllowPublic = False,
    worker_key: Annotated[
        str | None,
        typer.Option(envvar=WORKER_KEY_VARIABLE, metavar="KEY", help="The key that workers want."),
    ] = None,
    max_requests: MaxRequests = None,
    max_body_size: MaxBodySize = None,
    stall_timeout: StallTimeout = None,
    drain_timeout: DrainTimeout = None,
) -> None:
    """Route agents to running workers: Coda's, or unmodified vLLM servers."""
    import logging
    from dataclasses import replace

    from coda.gateway.process import run

    preset_routing = preset(policy).routing
    config = gateway_config(
        host=host,
        port=port,
        routing=routing or preset_routing,
        api_keys=api_keys,
        api_key_file=api_key_file,
        allow_public_without_key=allow_public_without_key,
        max_requests=max_requests,
        max_body_size=max_body_size,
        stall_timeout=stall_timeout,
        drain_timeout=drain_timeout,
    )
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    run(replace(config, workers=workers, worker_key=worker_key))
