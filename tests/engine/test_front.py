"""A worker's own routes on a real socket, before the real scheduler, and `coda switch`."""

import json
import socket
import threading
from argparse import Namespace
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import uvicorn
from prometheus_client import CollectorRegistry
from starlette.applications import Starlette
from typer.testing import CliRunner
from vllm.v1.engine.core import EngineCore

from coda import wire
from coda.cli.main import app as coda
from coda.engine.attention import planner
from coda.engine.control import front, telemetry
from coda.engine.start import additions
from coda.errors import UserError
from tests.cli.test_serve import call
from tests.engine.rig import Rig

ADMIN = {"Authorization": "Bearer admin"}


@pytest.fixture
def serve(monkeypatch):
    def start(admin="admin", worker="", api_key=None, scheduler_cls=additions.SCHEDULER):
        scheduler, runner = Rig("coda").scheduler, SimpleNamespace(attn_groups=[])
        rank = SimpleNamespace(vllm_config=scheduler.vllm_config, model_runner=runner)
        executor = SimpleNamespace(collective_rpc=lambda call: [call(rank)])
        core = SimpleNamespace(scheduler=scheduler, model_executor=executor, batch_queue=None)

        async def call_utility_async(method, *args):
            return getattr(EngineCore, method)(core, *args)

        telemetry.install()
        monkeypatch.setattr(front, "get_prometheus_registry", CollectorRegistry)
        monkeypatch.setenv(wire.ADMIN_KEY_VARIABLE, admin)
        monkeypatch.setenv(wire.WORKER_KEY_VARIABLE, worker)
        app = Starlette()
        app.add_middleware(front.WorkerFront)
        app.state.args = Namespace(api_key=api_key, scheduler_cls=scheduler_cls)
        monkeypatch.setattr(front, "Watchdog", lambda _: SimpleNamespace(has_given_up=False))
        engine_core = SimpleNamespace(call_utility_async=call_utility_async)
        app.state.engine_client = SimpleNamespace(engine_core=engine_core)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        return f"http://127.0.0.1:{listener.getsockname()[1]}", core.scheduler

    with ExitStack() as stack:
        yield start


def switch(*words):
    return CliRunner().invoke(coda, ["switch", *words], catch_exceptions=False).stdout


def test_coda_switch_changes_the_mode_and_the_preset(serve):
    url, _ = serve()
    assert "preset coda, active" in switch(url)
    assert "preset coda, observing" in switch(url, "observe")
    status = json.loads(switch(url, "paper", "--json"))
    assert (status["mode"], status["mechanisms"]["admission"]) == ("active", "tiered-aging")
    snapshot = json.loads(call(url + wire.SNAPSHOT_PATH)[1])
    assert (snapshot["preset"], snapshot["mode"]) == ("paper", "active")
    assert snapshot["tiers"]["gpu"]["capacity_bytes"] > snapshot["tiers"]["gpu"]["used_bytes"] == 0


def test_only_the_administrators_key_switches(serve):
    url, scheduler = serve(worker="worker")
    for key in ("", "Bearer worker", "Bearer admi", "admin"):
        assert call(url + wire.POLICY_PATH, {"preset": "vllm"}, Authorization=key)[0] == 401
    assert scheduler.coda.preset_name == "coda"
    assert call(url + wire.POLICY_PATH, {"preset": "vllm"}, **ADMIN)[0] == 200
    assert call(url + wire.SNAPSHOT_PATH, **ADMIN)[0] == 401


def test_without_an_administrators_key_the_switch_is_off(serve):
    url, _ = serve(admin="")
    assert call(url + wire.POLICY_PATH, {"observe": True}, Authorization="Bearer ")[0] == 403
    with pytest.raises(UserError, match="Set CODA_ADMIN_KEY"):
        switch(url)


def test_a_switch_that_cannot_be_obeyed_is_refused_and_changes_nothing(serve):
    url, scheduler = serve()
    for body in ({"preset": "vllm", "attention": "whole"}, {"observe": "yes"}, {"preset": ""}, []):
        assert call(url + wire.POLICY_PATH, body, **ADMIN)[0] == 400
    with pytest.raises(UserError, match="Unknown policy 'fast'"):
        switch(url, "fast")
    with scheduler.coda.guard:
        raise RuntimeError("A made-up fault.")
    with pytest.raises(UserError, match="stock vLLM until it restarts"):
        switch(url, "paper")
    assert "preset coda, stepped-aside" in switch(url)


def test_the_status_names_a_part_that_has_failed(serve, monkeypatch):
    url, _ = serve()
    assert "Failed" not in switch(url)
    monkeypatch.setattr(planner.guard, "is_sound", False)
    assert "Failed, and off until a restart: attention." in switch(url)


def test_vllms_api_key_also_guards_codas_routes(serve):
    url, _ = serve(api_key=["one", "two"])
    assert call(url + wire.SNAPSHOT_PATH)[0] == call(url + wire.ROUND_ENDS_PATH, [])[0] == 401
    assert call(url + wire.SNAPSHOT_PATH, Authorization="Bearer two")[0] == 200


def test_beside_another_scheduler_only_the_key_is_checked(serve):
    url, _ = serve(worker="admin", scheduler_cls="my.Scheduler")
    assert call(url + wire.SNAPSHOT_PATH)[0] == 401
    assert call(url + wire.SNAPSHOT_PATH, **ADMIN)[0] == 404
    with pytest.raises(UserError, match="has no switch"):
        switch(url)


def test_round_ends_of_a_later_gateway_are_taken(serve):
    url, _ = serve()
    ends = [{"session": "s", "tools": ["Bash"], "expected_ms": 40}, {"session": "t"}]
    assert call(url + wire.ROUND_ENDS_PATH, ends)[0] == 204
