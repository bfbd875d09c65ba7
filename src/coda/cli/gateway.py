"""`coda gateway`, and the gateway's flags, which `coda serve` shares."""

from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from coda.cli.engine_flags import SloFlags
from coda.cli.groups import with_groups
from coda.cli.settings_file import SettingsPath
from coda.errors import UserError
from coda.gateway.config import MIB, Adaptation, GatewayConfig, HistoryConfig, Limits, Timing
from coda.gateway.connect.settings import check_public_url
from coda.settings import DEFAULT_PRESET, PRESETS, Routing, format_size, parse_size, preset
from coda.wire import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, WORKER_KEY_VARIABLE

NO_HISTORY = "off"
_DEFAULTS = GatewayConfig()


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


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
        Path | None,
        Option(metavar="FILE", help="Keys, one a line: KEY, or KEY user=NAME. It is watched."),
    ] = None
    users: Annotated[
        Path | None,
        Option(metavar="FILE", help="Users' keys, teams, classes and limits. It is watched."),
    ] = None
    admin_key: Annotated[
        str | None,
        Option(envvar=ADMIN_KEY_VARIABLE, metavar="KEY", help="The administrator's key."),
    ] = None
    tls_cert: Annotated[
        Path | None, Option(metavar="FILE", help="Serve HTTPS with this chain. It is watched.")
    ] = None
    tls_key: Annotated[
        Path | None, Option(metavar="FILE", help="Its private key, if that is in another file.")
    ] = None
    alias: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[=MODEL]", help="Another name for a model, like 'claude-*'. Repeat it."
        ),
    ] = None
    no_adaptation: Annotated[
        list[Adaptation] | None,
        Option(help="Never adapt requests to the model in this way. Repeat it."),
    ] = None
    public_url: Annotated[
        str | None, Option(metavar="URL", help="The address that /connect gives to clients.")
    ] = None
    allow_public_without_key: Annotated[
        bool,
        Option("--allow-public-without-key", help="Listen beyond this machine with no key set."),
    ] = False
    max_requests: Annotated[
        int, Option(min=1, help="Requests open at once for each model and class. More get 429.")
    ] = _DEFAULTS.limits.max_requests
    model_max_requests: Annotated[
        list[str] | None,
        Option(metavar="MODEL=NUMBER", help="One model's own --max-requests. Repeat it."),
    ] = None
    overflow: Annotated[
        list[str] | None,
        Option(metavar="MODEL=OTHER", help="Where a full model's requests go. Repeat it."),
    ] = None
    background_per_worker: Annotated[
        int,
        Option(min=0, help="Background requests at once on a worker without classes. 0: any."),
    ] = _DEFAULTS.limits.background_per_worker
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
    hand_over_timeout: Annotated[
        int,
        Option(min=0, metavar="SECONDS", help="Let a drained worker hand sessions over this long."),
    ] = int(_DEFAULTS.timing.hand_over_timeout_s)
    record: Annotated[
        Path | None,
        Option(metavar="FILE", help="Append a trace of the traffic: lengths and tool names only."),
    ] = None
    history: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help=f"Keep a history of requests in this SQLite file, or `{NO_HISTORY}`.  "
            "[default: under `coda serve`, a file in CODA_HOME]",
        ),
    ] = None
    history_days: Annotated[
        int, Option(min=1, max=3660, help="How long the history keeps a request.")
    ] = _DEFAULTS.history.days
    history_size: Annotated[
        str, Option(metavar="SIZE", help="Beyond this, the history drops its oldest requests.")
    ] = format_size(_DEFAULTS.history.max_bytes)
    log_format: Annotated[LogFormat, Option(help="json also logs a line for each round.")] = (
        LogFormat.TEXT
    )

    def config(self, preset_routing: Routing, slo: SloFlags | None = None) -> GatewayConfig:
        """As yet without workers."""
        from coda.gateway.limits.models import parse_model_limits, parse_overflows
        from coda.gateway.net.files import ListFile, TextFile
        from coda.gateway.workers.catalog import parse_alias

        max_body_bytes = parse_size(self.max_body_size)
        if max_body_bytes < 1:
            raise UserError("--max-body-size would refuse every request. Give a size like 32MiB.")
        if self.tls_key and not self.tls_cert:
            raise UserError("--tls-key needs its certificate. Pass --tls-cert too.")
        for alias in self.alias or ():
            parse_alias(alias)
        key_file, slo = self.api_key_file, slo or SloFlags()
        return GatewayConfig(
            host=self.host,
            port=self.port,
            routing=self.routing or preset_routing,
            aliases=tuple(self.alias or ()),
            adaptations_off=tuple(self.no_adaptation or ()),
            public_url=self.public_url and check_public_url(self.public_url),
            api_keys=tuple(self.api_key or ()),
            api_key_file=ListFile(key_file, "--api-key-file") if key_file else None,
            users_file=TextFile(self.users, "--users") if self.users else None,
            overflows=parse_overflows(self.overflow or ()),
            admin_key=self.admin_key,
            tls_cert=self.tls_cert,
            tls_key=self.tls_key,
            allow_public_without_key=self.allow_public_without_key,
            record=self.record,
            history=self._history(),
            logs_rounds=self.log_format is LogFormat.JSON,
            slo=slo.slo(),
            limits=Limits(
                max_requests=self.max_requests,
                max_requests_by_model=parse_model_limits(self.model_max_requests or ()),
                background_per_worker=self.background_per_worker,
                max_body_bytes=max_body_bytes,
            ),
            timing=Timing(
                stall_timeout_s=self.stall_timeout,
                drain_timeout_s=self.drain_timeout,
                hand_over_timeout_s=self.hand_over_timeout,
            ),
        )

    def _history(self) -> HistoryConfig:
        if (max_bytes := parse_size(self.history_size)) < MIB:
            raise UserError("--history-size must be at least 1MiB.")
        path = None if self.history == Path(NO_HISTORY) else self.history
        return HistoryConfig(path=path, days=self.history_days, max_bytes=max_bytes)

    def start_logging(self, level: int) -> None:
        import logging

        from coda.gateway.reporting.logs import log_as_json

        if self.log_format is LogFormat.JSON:
            log_as_json(level)
        else:
            logging.basicConfig(level=level, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")


@with_groups
def gateway(
    *,
    worker: Annotated[
        list[str] | None, Option(metavar="URL", help="A worker's address. Repeat it for each.")
    ] = None,
    worker_dns: Annotated[
        list[str] | None,
        Option(metavar="URL", help="Each address of this URL's host is a worker. Repeat it."),
    ] = None,
    worker_file: Annotated[
        Path | None, Option(metavar="FILE", help="Workers' URLs, one a line. It is watched.")
    ] = None,
    worker_key: Annotated[
        str | None,
        Option(envvar=WORKER_KEY_VARIABLE, metavar="KEY", help="The key that the workers want."),
    ] = None,
    worker_ca: Annotated[
        Path | None, Option(metavar="FILE", help="Whom to trust for workers' certificates.")
    ] = None,
    policy: Annotated[
        str, Option(help=f"Route as this preset does: {', '.join(PRESETS)}.")
    ] = DEFAULT_PRESET,
    front: GatewayFlags,
    slo: SloFlags,
    settings_file: SettingsPath = None,
) -> None:
    """Route agents to running workers: Coda's, or unmodified vLLM servers."""
    import logging

    from coda.gateway.net.files import ListFile
    from coda.gateway.process import run

    if not (worker or worker_dns or worker_file):
        raise UserError("The gateway needs workers. Pass --worker, --worker-dns or --worker-file.")
    config = replace(
        front.config(preset(policy).routing, slo),
        workers=worker or (),
        worker_dns=worker_dns or (),
        worker_file=ListFile(worker_file, "--worker-file") if worker_file else None,
        worker_key=worker_key,
        worker_ca=worker_ca,
    )
    front.start_logging(logging.INFO)
    run(config)
