"""vLLM's real renderer for the tiny model with a strict template. No engine is started."""

import pytest
from vllm.config import ModelConfig, VllmConfig
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.renderers.registry import renderer_from_config

from testkit import strict_chat


@pytest.fixture(scope="session")
def strict_config(tmp_path_factory):
    folder = strict_chat.write(tmp_path_factory.mktemp("strict"))
    return VllmConfig(model_config=ModelConfig(str(folder), max_model_len=2000))


@pytest.fixture
def online_renderer(strict_config):
    def build(template=None, reasoning_parser="qwen3", **defaults):
        return OnlineRenderer(
            strict_config.model_config,
            renderer,
            request_logger=None,
            chat_template=template,
            chat_template_content_format="auto",
            enable_auto_tools=True,
            tool_parser="qwen3_coder",
            reasoning_parser=reasoning_parser,
            default_chat_template_kwargs=defaults,
        )

    renderer = renderer_from_config(strict_config)
    yield build
    renderer.shutdown()
