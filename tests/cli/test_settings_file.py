"""Flags, variables and the settings file, through the real commands' parameters."""

import os
import re
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from coda.cli.main import app
from coda.engine.start import launch
from coda.errors import UserError


@pytest.fixture
def parse(tmp_path, monkeypatch):
    """What a command would be called with."""

    def parse(command, text=None, *flags, **variables):
        monkeypatch.setattr(os, "environ", variables)
        if text is not None:
            (tmp_path / "coda.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
            flags = [*flags, f"--settings={tmp_path}/coda.toml"]
        group = typer.main.get_command(app)
        parent = group.context_class(group)
        return group.commands[command].make_context(command, list(flags), parent=parent).params

    return parse


def test_flag_beats_variable_beats_file_beats_default(parse):
    text = "version = 1\nport = 1\nmax-requests = 1\nstall_timeout = 1"
    values = parse("gateway", text, "--port=3", CODA_PORT="2", CODA_MAX_REQUESTS="2")
    names = ("port", "max_requests", "stall_timeout", "drain_timeout")
    assert [values[name] for name in names] == [3, 2, 1, 30]


def test_one_file_serves_all_commands(parse):
    text = """
        model = "org/name"
        policy = "paper"
        worker = ["http://a:1", "http://b:1"]
        alias = "claude-*"
        workers = 2
        dram = 0
        disk = "~/kv"
        prefetch = false
        worker-key = "inner"
        [vllm]
        max-model-len = 4096
    """
    gateway, serve, worker = (parse(name, text) for name in ("gateway", "serve", "worker"))
    assert worker["worker_key"] == gateway["worker_key"] == "inner"
    assert os.environ == {}
    assert gateway["policy"] == serve["policy"] == worker["policy"] == "paper"
    assert [*gateway["worker"], *serve["alias"]] == ["http://a:1", "http://b:1", "claude-*"]
    assert (serve["workers"], worker["dram"], worker["prefetch"]) == (2, "0", False)
    assert Path(worker["disk"]) == Path.home() / "kv"
    assert serve["arguments"] == worker["arguments"] == ["org/name", "--max-model-len=4096"]


def test_variables_take_lists_switches_the_model_and_the_file(parse, tmp_path):
    (tmp_path / "named.toml").write_text('model = "from-file"\nport = 7')
    variables = {"CODA_ALIAS": "a=m b=m", "CODA_PREFETCH": "0", "CODA_MODEL": "m"}
    values = parse("serve", CODA_SETTINGS=f"{tmp_path}/named.toml", **variables)
    assert (list(values["alias"]), values["prefetch"]) == (["a=m", "b=m"], False)
    assert (values["arguments"], values["port"]) == (["m"], 7)


def test_vllms_flags_are_spelled_out_and_yield_to_the_command_line(parse):
    text = """
        model = "from-file"
        [vllm]
        port = 8001
        enforce_eager = true
        async-scheduling = false
        enable-lora = true
        served-model-name = ["a", "b"]
        speculative-config = { method = "ngram", num_speculative_tokens = 3 }
    """
    spelled = [
        "--enforce-eager",
        "--no-async-scheduling",
        *("--served-model-name", "a", "b"),
        '--speculative-config={"method": "ngram", "num_speculative_tokens": 3}',
    ]
    given = ["--port", "9", "--no-enable_lora", "--config", "vllm.yaml"]
    assert parse("worker", text, *given)["arguments"] == ["from-file", *spelled, *given]
    assert parse("worker", text, "mine", *given)["arguments"] == ["mine", *spelled, *given]
    assert "from-file" not in parse("worker", text, "--model=mine")["arguments"]


def test_a_workers_keys_from_the_file_reach_its_api_server(tmp_path, monkeypatch):
    (tmp_path / "coda.toml").write_text('worker-key = "inner"\nadmin-key = "from-file"')
    monkeypatch.setattr(os, "environ", {"CODA_ADMIN_KEY": "from-variable"})
    monkeypatch.setattr(launch, "serve", lambda *_: None)
    words = ["worker", "--dram=0", f"--settings={tmp_path}/coda.toml"]
    CliRunner().invoke(app, words, catch_exceptions=False)
    assert os.environ["CODA_WORKER_KEY"] == "inner"
    assert os.environ["CODA_ADMIN_KEY"] == "from-variable"


def test_supervised_worker_obeys_only_its_command_line(parse):
    values = parse("worker", "[vllm]\nseed = 1", "m", CODA_SUPERVISED="1", CODA_POLICY="paper")
    assert (values["policy"], list(values["arguments"])) == ("coda", ["m"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max-request = 1", "unknown key, 'max-request'. Did you mean max-requests?"),
        ("TLS_CERT = 'a'", "Did you mean tls-cert?"),
        ("[vlm]", "Did you mean vllm?"),
        ("tensor-parallel-size = 2", "vLLM's flags go under [vllm]"),
        ("[vllm]\napi-key-file = 'keys'", "api-key-file is Coda's setting. Move it above [vllm]"),
        ("[vllm]\nport = 1", "port is Coda's setting"),
        ("[vllm]\n'--seed' = 1", "not a flag's name"),
        ("[vllm]\nrevision = 2026-01-01", "Put it in quotes"),
        ("version = 2\nnovel = 1", "this Coda reads version = 1"),
        ("port = 70000", "port in "),
        ("routing = 'best'", "routing in "),
        ("host = ['a']", "must be one string or number"),
        ("allow-public-without-key = 'false'", "must be true or false"),
        ("model = 1", "model must be a string"),
        ("admin-key = ''", "is empty"),
        ("max-requests = 1\nmax_requests = 2", "twice"),
        ("\nport: 1", "line 2"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("port = 1".encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_mistakes_in_the_file_are_named(text, cause, parse):
    with pytest.raises(UserError, match=re.escape(cause)):
        parse("serve", text)


def test_bad_variable_is_blamed_and_not_the_flag(parse):
    with pytest.raises(UserError, match="CODA_PORT is not valid"):
        parse("gateway", "port = 1", CODA_PORT="eighty")
    with pytest.raises(UserError, match="CODA_PREFETCH is not valid"):
        parse("serve", CODA_PREFETCH="maybe")
    with pytest.raises(typer.BadParameter):
        parse("gateway", "port = 1", "--port=eighty", CODA_PORT="2")


def test_unknown_variable_draws_a_warning_but_kubernetes_own_do_not(parse, capsys):
    injected = {
        "CODA_PORT": "tcp://192.0.2.1:80",
        "CODA_PORT_80_TCP_ADDR": "192.0.2.1",
        "CODA_WORKERS_SERVICE_HOST": "192.0.2.2",
    }
    values = parse("gateway", CODA_API_KEYS="secret", CODA_DRAM="0", CODA_HOME="/", **injected)
    assert values["port"] == 8000
    assert capsys.readouterr().err == (
        "coda: Ignoring 'CODA_API_KEYS', which is not a setting. Did you mean CODA_API_KEY?\n"
    )
