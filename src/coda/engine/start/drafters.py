"""Which of vLLM's drafters a worker starts with. Only `add_to` imports vLLM."""

import copy
import os
from argparse import Namespace
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from coda.engine.compat import support, versions
from coda.engine.log import logger
from coda.engine.start import additions, checkpoint, draft_vouchers
from coda.engine.start.checkpoint import Checkpoint
from coda.errors import UserError
from coda.policy.drafts import HEAD_DRAFTS, head_drafts, size_schedule
from coda.settings import Speculation, WorkerSettings

USUAL_MAX_SEQS = 256
"""The smaller of vLLM's defaults for `--max-num-seqs` on a GPU."""
LAYERS_PER_HEAD_DRAFT = 8
"""Each of a head's drafts costs about one layer. In a shallower model that eats the head's lead."""

_OWN_DRAFTER = ("speculative_config", "spec_method", "spec_model", "spec_tokens")
_PARALLEL_SIZES = (
    "pipeline_parallel_size",
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
)
UNVOUCHED = "this model has recurrent layers, and `coda doctor` has not passed its drafts here"


def is_wanted(own: Mapping[str, Any], settings: WorkerSettings) -> bool:
    """Whether Coda is to choose a drafter. `own` are the user's flags for vLLM."""
    has_own = any(own[name] for name in own if name.partition(".")[0] in _OWN_DRAFTER)
    return not (has_own or settings.observe or settings.policy.speculation is Speculation.OFF)


def obstacle(own: Mapping[str, Any]) -> str | None:
    """Why `auto` does without drafts. vLLM may start all the same, and fail or differ later."""
    if any(str(own.get(name) or 1) != "1" for name in _PARALLEL_SIZES):
        return "Coda has not tried it with pipeline or context parallelism"
    if own.get("logits_processors"):
        return "your --logits-processors may not expect drafts"
    if any(own[name] for name in own if name.startswith("watermark_config")):
        return "watermarking needs a drafter that samples"
    if os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0":
        return "VLLM_BATCH_INVARIANT is set, and drafts depend on other requests"
    return None


def candidates(
    own: Mapping[str, Any], settings: WorkerSettings, model: Checkpoint, is_gpu: bool = True
) -> list[dict[str, Any]]:
    """Values of `--speculative-config`, best first."""
    asked, most = settings.policy.speculation, settings.policy.drafts.max_drafts
    suffix: dict[str, Any] = {"method": "suffix", "num_speculative_tokens": most}
    if own.get("worker_cls", "auto") not in ("auto", additions.WORKER):
        suffix["suffix_decoding_corpus_tokens"] = 0  # Only Coda's worker keeps scopes apart.
    head: dict[str, Any] = {
        "method": "mtp",
        "num_speculative_tokens": head_drafts(settings.policy.drafts),
    }
    if settings.policy.drafts.size_drafts and is_gpu:  # The CPU's drafter cuts its own drafts.
        for drafter in (head, suffix):
            drafter["num_speculative_tokens_per_batch_size"] = size_schedule(
                drafter["num_speculative_tokens"], int(own.get("max_num_seqs") or USUAL_MAX_SEQS)
            )
    if asked is not Speculation.AUTO:
        return [head if asked is Speculation.MTP else suffix]
    # A head was not trained with the user's adapters, and another connector may not move its KV.
    transfer = own.get("kv_transfer_config")
    is_alone = not own.get("enable_lora") and (not transfer or additions.PLUGIN in str(transfer))
    pays = model.num_layers >= LAYERS_PER_HEAD_DRAFT * HEAD_DRAFTS
    return [head, suffix] if model.has_mtp_head and pays and is_alone else [suffix]


def for_other_host(
    model: str | None, own: Mapping[str, Any], settings: WorkerSettings
) -> dict[str, Any] | None:
    """The drafter that `coda flags` prints, with no vLLM at hand to try it on."""
    if not is_wanted(own, settings):
        return None
    if settings.policy.speculation is not Speculation.AUTO:
        return candidates(own, settings, Checkpoint())[0]
    found = checkpoint.read(model, own) if model else Checkpoint()
    best = candidates(own, settings, found)[0]
    if mismatch := find_spec("vllm") and versions.mismatch():
        why = mismatch
    elif not found.config:
        why = "it depends on the model, so name the model or give --speculation"
    elif best["method"] == "suffix" and found.is_recurrent:
        why = f"{UNVOUCHED}. Once it has, give --speculation suffix"
    elif own.get("enable_lora"):
        why = "beside --enable-lora vLLM may refuse it. To try, give --speculation suffix"
    elif not (why := obstacle(own) or ""):
        return best
    logger.warning("These flags leave speculation off: %s.", why)
    return None


def add_to(args: Namespace) -> None:
    """Give the result of `launch.arguments` the best drafter that vLLM accepts with its flags.

    `auto` falls back to none. A method that was named must work.
    """
    from vllm.platforms import current_platform

    own, extra = vars(args), args.additional_config
    if args.scheduler_cls != additions.SCHEDULER:
        return
    if not is_wanted(own, settings := additions.read_settings(extra["coda"])):
        return
    if why := support.off().get("drafts"):
        return logger.warning("Speculation is off: %s.", why)
    is_auto, is_gpu = settings.policy.speculation is Speculation.AUTO, current_platform.is_cuda()
    why = obstacle(own) if is_auto else None
    if not (is_gpu or type(current_platform).__module__.startswith("coda.")):
        why = "Coda cannot keep users' drafts apart on this kind of device"
    model = checkpoint.read(args.model, own) if is_gpu else Checkpoint()
    for drafter in () if why else candidates(own, settings, model, is_gpu):
        if not (why := _refusal(args, drafter, is_auto=is_auto)):
            args.speculative_config = drafter
            extra["coda"]["drafter"] = drafter["method"]
            method, most = drafter["method"], drafter["num_speculative_tokens"]
            return logger.info("Speculation: up to %d %s drafts a step.", most, method)
    if not is_auto:
        raise UserError(f"--speculation {settings.policy.speculation} cannot work: {why}.")
    logger.warning("Speculation is off: %s.", why)


def _refusal(args: Namespace, drafter: dict[str, Any], *, is_auto: bool) -> str | None:
    """vLLM checks a drafter against the model and the other flags as it builds its config."""
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    trial = AsyncEngineArgs.from_cli_args(copy.deepcopy(args))
    trial.speculative_config = dict(drafter)
    try:
        config = trial.create_engine_config(UsageContext.OPENAI_API_SERVER)
    except Exception as error:  # vLLM refuses with many kinds of error.
        lines = [line.strip() for line in str(error).splitlines()] or [type(error).__name__]
        # pydantic puts the message between a count of errors and a dump of the input.
        message = lines["validation error" in lines[0]].partition(" [type=")[0]
        return f'vLLM says "{message.removeprefix("Value error, ")}"'
    model = config.model_config
    if config.speculative_config.method != drafter["method"]:
        return "the checkpoint brings a drafter of its own, which vLLM uses in place of Coda's"
    if model.runner_type != "generate" or model.is_encoder_decoder or model.is_diffusion:
        return "this model is not a plain decoder"
    if config.scheduler_config.max_num_batched_tokens <= drafter["num_speculative_tokens"]:
        return "--max-num-batched-tokens leaves no room for the drafts"
    is_recurrent = model.is_hybrid or model.is_attention_free
    if drafter["method"] == "suffix" and is_recurrent and not draft_vouchers.has(args.model):
        if is_auto:
            return UNVOUCHED
        logger.warning("Suffix drafts are on because you named them, but %s.", UNVOUCHED)
    return None
