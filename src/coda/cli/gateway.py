"""`coda gateway`, and the gateway's flags, which `coda serve` shares."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from coda.cli.groups import with_groups
from coda.errors import UserError
from coda.gateway.config import GatewayConfig, Limits, Timing
from coda.settings import DEFAULT_PRESET, PRESETS, Routing, format_size, parse_size, preset
from coda.wire import WORKER_KEY_VARIABLE

API_KEY_VARIABLE = "CODA_API_KEY"
_DEFAULTS = GatewayConfig()


@dataclass(frozen=True)
class GatewayFlags:
    host: Annotated[str, Option(help="The address to listen on.")] = _DEFAULTS.host
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on.")] = _DEFAULTS.port
    routing: Annotated[Routing | None, Option(help="Route this way, whatever the policy.")] = None
    api_key: Annotated[
        list[str] | None,
        Option(
            envvar=API_KEY_VARIABLE,
            metavar="KEY",
            help="A key that clients must send. Repeat it to give each user their own.",
        ),
    ] = None
    api_key_file: Annotated[
        Path | None, Option(help="A file of keys, one a line. # begins a comment line.")
    ] = None
    allow_public_without_key: Annotated[
        bool,
        Option("--allow-public-without-key", help="Listen beyond this machine with no key set."),
    ] = False
    max_requests: Annotated[int, Option(min=1, help="Requests open at once. More get 429.")] = (
        _DEFAULTS.limits.max_requests
    )
    max_body_size: Annotated[str, Option(metavar="SIZE", help="The largest request body.")] = (
        format_size(_DEFAULTS.limits.max_body_bytes)
    )
    stall_timeout: Annotated[
        int,
        Option(
            min=1, metavar="SECONDS", help="Take out a worker after this long with no progress."
        ),
    ] = int(_DEFAULTS.timing.stall_timeout_s)
    drain_timeout: Annotated[
        int, Option(min=0, metavar="SECONDS", help="On shutdown, let open requests run this long.")
    ] = int(_DEFAULTS.timing.drain_timeout_s)
    record: Annotated[
        Path | None,
        Option(metavar="FILE", help="Append a trace of the traffic: lengths and tool names only."),
    ] = None

    def config(self, preset_routing: Routing) -> GatewayConfig:
        """As yet without workers."""
        max_body_bytes = parse_size(self.max_body_size)
        if max_body_bytes < 1:
            raise UserError("--max-body-size would refuse every request. Give a size like 32MiB.")
        from_file = _read_keys(self.api_key_file) if self.api_key_file else []
        return GatewayConfig(
            host=self.host,
            port=self.port,
            routing=self.routing or preset_routing,
            api_keys=[*(self.api_key or ()), *from_file],
            allow_public_without_key=self.allow_public_without_key,
            record=self.record,
            limits=Limits(max_requests=self.max_requests, max_body_bytes=max_body_bytes),
            timing=Timing(stall_timeout_s=self.stall_timeout, drain_timeout_s=self.drain_timeout),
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


@with_groups
def gateway(
    *,
    worker: Annotated[
        list[str], Option(metavar="URL", help="A worker's address. Repeat it for each.")
    ],
    worker_key: Annotated[
        str | None,
        Option(envvar=WORKER_KEY_VARIABLE, metavar="KEY", help="The key that the workers want."),
    ] = None,
    policy: Annotated[
        str, Option(help=f"Route as this preset does: {', '.join(PRESETS)}.")
    ] = DEFAULT_PRESET,
    front: GatewayFlags,
) -> None:
    """Route agents to running workers: Coda's, or unmodified vLLM servers."""
    import logging

    from coda.gateway.process import run

    config = front.config(preset(policy).routing)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    run(replace(config, workers=worker, worker_key=worker_key))
