"""`coda serve`."""

import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from coda.cli.engine_flags import (
    ModelAndFlags,
    PresetName,
    ProfilePath,
    Switches,
    TierFlags,
    TtftFlags,
    as_flags,
    choose_model,
)
from coda.cli.gateway import GatewayFlags
from coda.cli.groups import with_groups
from coda.engine.models import CPU_DEFAULT
from coda.errors import UserError
from coda.settings import DEFAULT_PRESET, home

if TYPE_CHECKING:
    from coda.gateway.config import GatewayConfig


@with_groups
def serve(
    *,
    arguments: ModelAndFlags = None,
    workers: Annotated[
        int | None, Option(min=1, max=256, help="Divide the GPUs, or the cores, among this many.")
    ] = None,
    policy: PresetName = DEFAULT_PRESET,
    tiers: TierFlags,
    profile: ProfilePath = None,
    verbose: Annotated[bool, Option("--verbose", help="Show vLLM's log too.")] = False,
    front: GatewayFlags,
    slo: TtftFlags,
    switches: Switches,
) -> None:
    """Serve a model to coding agents: vLLM workers, and a gateway at one URL."""
    import logging
    import os
    import secrets

    from coda.fleet import devices, host, local
    from coda.gateway.access import bind

    config = front.config(switches.apply(policy).routing)
    gpus = devices.gpus()
    dram_bytes, disk_bytes = tiers.sizes(has_gpu=bool(gpus))
    listener = bind(config)  # Before the slow start, so that a port in use is reported at once.
    model, flags = choose_model(arguments, has_gpu=bool(gpus))

    _refuse_other_listeners(flags)
    if workers is None:
        shares = [devices.Share()]
    elif gpus:
        shares = devices.divide_gpus(workers, gpus, flags)
    else:
        shares = devices.divide_cores(workers, sorted(os.sched_getaffinity(0)))
    command = [sys.executable, "-m", "coda.cli", "worker", model, *flags, *as_flags(slo, switches)]
    command += [f"--policy={policy}", f"--dram={dram_bytes // len(shares)}"]
    command += [f"--disk={tiers.disk}", f"--disk-size={disk_bytes}"] if tiers.disk else []
    command += [f"--profile={profile}"] if profile else []

    logs, key = home() / "logs", secrets.token_urlsafe(32)
    try:
        logs.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {logs}: {error.strerror}. Set CODA_HOME.") from None
    port = listener.getsockname()[1]
    fleet = [
        local.LocalWorker(
            f"worker {i}", command, share, key, logs / f"{port}-worker-{i}.log", _say, verbose
        )
        for i, share in enumerate(shares)
    ]
    config = replace(config, workers=[worker.url for worker in fleet], worker_key=key)

    place = "the GPU" if gpus else "the CPU"
    if len(gpus) > 1:
        place = f"{len(shares)} worker{'s' * (len(shares) > 1)} ({len(gpus)} GPUs are visible)"
    caveat = " This model is for trying Coda out: it is too small to drive an agent."
    _say(f"Starting {model} on {place}, policy {policy}.{caveat * (model == CPU_DEFAULT)}")
    _say(f"vLLM's log: {fleet[0].log_path}")
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    host.run(fleet, config, listener, on_ready=lambda url, name: _announce(url, name, config))


def _refuse_other_listeners(flags: list[str]) -> None:
    """The gateway could not reach a worker that took these."""
    import os

    for flag in flags:
        if flag.replace("_", "-").startswith(("--ssl-", "--uds", "--headless")):
            raise UserError(
                f"{flag.partition('=')[0]} would hide the workers from the gateway. "
                "For TLS, put a proxy in front of Coda."
            )
    if os.environ.get("VLLM_API_KEY"):
        raise UserError("The gateway checks keys. Set CODA_API_KEY in place of VLLM_API_KEY.")


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _announce(url: str, model: str, config: "GatewayConfig") -> None:
    import json
    import shlex

    messages = [{"role": "user", "content": "Write a haiku about caches."}]
    body = json.dumps({"model": model, "messages": messages, "max_tokens": 48})
    key = ' -H "Authorization: Bearer $CODA_API_KEY"' if config.api_keys else ""
    print(
        f"\nCoda is serving at {url}\n\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(body)}\n\n"
        f"To connect an agent: coda connect claude --url {url}   (or codex, opencode)",
        flush=True,
    )
