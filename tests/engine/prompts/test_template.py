"""The check of a chat template, on vLLM's real renderer."""

import pytest

from coda.engine.prompts import template
from coda.engine.prompts.served_template import ServedTemplate
from testkit import strict_chat

pytestmark = pytest.mark.needs("prompts")

STRICT = strict_chat.TEMPLATE.read_text()
KEEPS_REASONING = "preserve_thinking or loop.index0 > found.last_question"
TURNS = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content or '' }}{{ CALLS }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
PLAIN = TURNS.replace("CALLS", "m.tool_calls | tojson if m.tool_calls else ''")


def keeping_reasoning_if(condition):
    assert KEEPS_REASONING in STRICT
    return STRICT.replace(KEEPS_REASONING, condition)


@pytest.fixture
def check(online_renderer):
    return lambda *args, **kwargs: template.check(ServedTemplate(online_renderer(*args, **kwargs)))


async def test_a_template_like_qwens_loses_the_last_task_and_its_switch_is_named(check):
    verdict = await check()
    assert verdict.keeps_prefix is False
    assert verdict.detail == (
        "A tool round extends the last prompt and its output. When the user writes again, "
        "everything since the user's previous message is computed again. "
        """--default-chat-template-kwargs '{"preserve_thinking": true}' keeps it."""
    )
    assert (await check(preserve_thinking=True)).keeps_prefix


async def test_a_switch_of_any_name_is_found_and_the_users_own_defaults_stay(check):
    source = keeping_reasoning_if("forget_thoughts is false or loop.last")
    verdict = await check(source, effort="low")
    assert verdict.detail.startswith("After each tool call, the model's last output is computed")
    assert verdict.detail.endswith("""'{"effort": "low", "forget_thoughts": false}' keeps it.""")


async def test_turning_reasoning_off_is_not_offered_as_a_remedy(check):
    verdict = await check(keeping_reasoning_if("enable_thinking is false"))
    assert verdict.detail.startswith("After each tool call")
    assert "No switch" in verdict.detail


async def test_a_model_whose_reasoning_is_off_is_not_taken_to_reason(check):
    assert (await check(enable_thinking=False, preserve_thinking=True)).keeps_prefix
    assert (await check(PLAIN, reasoning_parser=None)).keeps_prefix
    assert "the model's last output" in (await check(PLAIN)).detail


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (TURNS.replace("CALLS", "''"), "After each tool call, the model's last output"),
        ("{{ messages | length }}" + PLAIN, "After each tool call, the whole context"),
        ("{{ strftime_now('%H:%M') }}" + PLAIN, "time of day"),
    ],
    ids=["drops tool calls", "counts the turns", "tells the time"],
)
async def test_what_is_computed_again_is_named(check, source, words):
    verdict = await check(source, reasoning_parser=None)
    assert verdict.keeps_prefix is False and words in verdict.detail


async def test_a_template_that_refuses_tools_gets_no_verdict(check):
    source = "{% if messages[-1].role == 'tool' %}{{ raise_exception('No tools.') }}{% endif %}"
    verdict = await check(source + PLAIN)
    assert verdict.keeps_prefix is None and verdict.detail.endswith("No tools.")
