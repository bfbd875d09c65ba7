import pickle
import shutil

import pytest

from coda.cli.engine_flags import named_model
from coda.engine.start import launch, models
from coda.engine.start.additions import SCHEDULER, read_settings
from coda.errors import UserError
from coda.settings import PRESETS, WorkerSettings


def arguments(*flags, model=models.GPU_DEFAULT, preset="coda", dram=1 << 30, **tiers):
    settings = WorkerSettings(PRESETS[preset], preset=preset)
    return launch.arguments(model, flags, settings, launch.TierSizes("id", dram, **tiers))


@pytest.mark.parametrize(
    ("model", "parsers"),
    [
        (models.GPU_DEFAULT, ("qwen3_coder", None)),
        ("Qwen/Qwen3-235B-A22B-FP8", ("hermes", "qwen3")),
        ("Qwen/Qwen3-235B-A22B-Instruct-2507", ("hermes", None)),
        ("/models/GLM-4.6", ("glm45", "glm45")),
        ("mistralai/Devstral-Small-2507", ("mistral", None)),
        ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", None),
        ("someone/unknown", None),
    ],
)
def test_well_known_models_get_their_parsers(model, parsers):
    assert models.parsers(model) == parsers


def test_vllm_knows_every_parser_that_we_name():
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    for tools, reasoning in filter(None, models.PARSERS.values()):
        assert tools in ToolParserManager.list_registered()
        assert reasoning in (None, *ReasoningParserManager.list_registered())


def test_defaults_are_added_and_the_users_flags_kept():
    default = arguments()
    assert (default.tool_call_parser, default.enable_auto_tool_choice) == ("qwen3_coder", True)
    assert default.host == "127.0.0.1"
    own = arguments("--tool-call-parser=hermes", '--additional-config={"a": 1}', "--middleware=m.M")
    assert own.tool_call_parser == "hermes"
    assert (set(own.additional_config), own.middleware[0]) == ({"a", "coda"}, "m.M")


def test_the_users_threshold_tunes_the_cache_aware_baseline():
    tuned = arguments("--cache-aware-admission-threshold=0.7", preset="vllm-cache-aware")
    assert (
        read_settings(tuned.additional_config["coda"]).policy.queueing.cache_aware_threshold == 0.7
    )


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--no-such-flag", "vLLM refuses these flags: unrecognized arguments: --no-such-flag"),
        ("--kv-offloading-size=4", "beside --kv-offloading-size. Drop that, or use --dram 0"),
        ("--data-parallel-size=2", "a session would not stay on its data-parallel rank"),
        ("--scheduler-cls=coda.plugin.Scheduler", "hold Coda's already"),
        ("--api-key=another", "No request can bear both CODA_WORKER_KEY and another --api-key"),
    ],
)
def test_flags_that_cannot_work_are_named(flag, message, monkeypatch):
    monkeypatch.setenv("CODA_WORKER_KEY", "key")
    with pytest.raises(UserError, match=message):
        arguments(flag)


def test_the_default_tiers_give_way_to_the_users_connector(coda_log):
    own = '--kv-transfer-config={"kv_connector": "ExampleConnector", "kv_role": "kv_both"}'
    args = arguments(own, is_default=True)
    assert (args.kv_transfer_config.kv_connector, args.scheduler_cls) == (
        "ExampleConnector",
        SCHEDULER,
    )
    assert coda_log() == [
        "Coda's DRAM and disk tiers are off: they cannot work beside your own --kv-transfer-config."
    ]


def test_the_users_scheduler_is_kept_and_coda_stays_out(coda_log):
    args = arguments("--scheduler-cls=my.Scheduler")
    assert (args.scheduler_cls, args.kv_transfer_config) == ("my.Scheduler", None)
    assert coda_log() == ["Your --scheduler-cls is kept, so Coda's policies and tiers are off."]


def test_a_data_parallel_rank_with_its_own_port_is_a_worker():
    assert arguments("-dp", "2", "--data-parallel-rank=1").scheduler_cls == SCHEDULER


def test_the_model_and_the_flags_may_come_as_vllm_serve_takes_them(tmp_path):
    config = tmp_path / "vllm.yaml"
    config.write_text("model: org/name\nhost: 0.0.0.0\napi-key: k\nmax_model_len: 99\nport: 1")
    model, flags = named_model(["--config", str(config), "--port=9", "-tp", "2"])
    args = arguments(*flags, model=model)
    assert (args.model, args.host, args.api_key) == ("org/name", "0.0.0.0", ["k"])
    assert (args.max_model_len, args.port, args.tensor_parallel_size) == (99, 9, 2)
    assert not args.disable_uvicorn_access_log
    assert arguments("--port", "9", "org/last", model=None).model == "org/last"


def test_only_the_attention_plan_is_in_the_key_of_vllms_compile_cache(tiny_model):
    from vllm import EngineArgs

    def factors(preset, *flags):
        args = arguments(*flags, model=tiny_model, preset=preset)
        config = pickle.loads(pickle.dumps(EngineArgs.from_cli_args(args).create_engine_config()))
        return config.compile_factors()

    whole = factors("vllm")
    assert whole == factors("cachewise")
    assert factors("paper") != whole != factors("vllm", '--additional-config={"a": 1}')


def test_what_changes_the_kv_changes_the_fingerprint(tiny_model, tmp_path):
    from vllm import EngineArgs

    from coda.engine.config import configuration
    from coda.engine.tiers.fingerprint import kv_fingerprint

    def config(*flags, model=tiny_model):
        return EngineArgs.from_cli_args(arguments(*flags, model=model)).create_engine_config()

    def fingerprint(*flags):
        return kv_fingerprint(config(*flags), layout=None)

    assert fingerprint() == fingerprint("--max-model-len=512", "--max-num-seqs=3")
    changes = [
        *("--revision=v2", "--kv-cache-dtype=fp8", "--dtype=float16", "--load-format=dummy"),
        *("--attention-backend=TRITON_ATTN", "--enable-lora"),
    ]
    assert len({fingerprint(), *map(fingerprint, changes)}) == 1 + len(changes)
    quantized = config()
    quantized.model_config.quantization = "fp8"
    assert kv_fingerprint(quantized, layout=None) != fingerprint()

    offline = tmp_path / "models--org--name" / "snapshots" / ("a" * 40)
    shutil.copytree(tiny_model, offline)
    assert configuration(config(model=str(offline)))["model"] == "org/name"
