import shutil

import pytest

from coda.engine import launch, models
from coda.errors import UserError
from coda.settings import PRESETS, WorkerSettings


def arguments(*flags, model=models.GPU_DEFAULT, preset="coda", dram=1 << 30):
    settings = WorkerSettings(PRESETS[preset])
    return launch.arguments(model, flags, settings, launch.TierSizes("id", dram))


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


def test_the_cache_aware_baseline_is_vllms_own():
    tuned = arguments("--cache-aware-admission-threshold=0.7", preset="vllm-cache-aware")
    assert (tuned.cache_aware_admission_window, tuned.cache_aware_admission_threshold) == (64, 0.7)
    assert arguments().cache_aware_admission_window == 0


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--no-such-flag", "vLLM refuses these flags: unrecognized arguments: --no-such-flag"),
        ("--scheduler-cls=my.Scheduler", "Leave out --scheduler-cls"),
        ("--kv-offloading-size=4", "add --dram 0"),
        ("--data-parallel-size=2", "--workers N"),
    ],
)
def test_flags_that_cannot_work_are_named(flag, message):
    with pytest.raises(UserError, match=message):
        arguments(flag)


def test_what_changes_the_kv_changes_the_fingerprint(tiny_model, tmp_path):
    from vllm import EngineArgs

    from coda.engine.config import configuration, kv_fingerprint

    def config(*flags, model=tiny_model):
        return EngineArgs.from_cli_args(arguments(*flags, model=model)).create_engine_config()

    def fingerprint(*flags):
        return kv_fingerprint(config(*flags), layout=None)

    assert fingerprint() == fingerprint("--max-model-len=512", "--max-num-seqs=3")
    changes = [
        *("--revision=v2", "--kv-cache-dtype=fp8", "--dtype=float16", "--load-format=dummy"),
        *("--attention-backend=TRITON_ATTN", "--enable-lora", "--enable-lora"),
    ]
    assert len({fingerprint(), *map(fingerprint, changes)}) == 1 + len(changes)
    quantized = config()
    quantized.model_config.quantization = "fp8"
    assert kv_fingerprint(quantized, layout=None) != fingerprint()

    offline = tmp_path / "models--org--name" / "snapshots" / ("a" * 40)
    shutil.copytree(tiny_model, offline)
    assert configuration(config(model=str(offline)))["model"] == "org/name"
