import asyncio

import pytest

from testkit import renderer, strict_chat
from tests.gateway.adapt.dialects import Dialect
from tests.gateway.answers import APIS
from tests.gateway.rendering import RenderingWorker

WINDOW = 8192
# It keeps any system message in place. Like most templates, it has no role for developers.
LENIENT = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"


@pytest.fixture(scope="session")
def front_ends(tmp_path_factory):
    model = strict_chat.write(tmp_path_factory.mktemp("strict"), max_tokens=WINDOW)
    flags = "--served-model-name=mock", *strict_chat.PARSER_FLAGS
    return {
        name: asyncio.run(renderer.start(model, *flags, *more))
        for name, more in (("strict", []), ("lenient", [f"--chat-template={LENIENT}"]))
    }


@pytest.fixture
def strict(front_ends):
    """A worker whose model takes only text, and only one system message."""
    return RenderingWorker(vllm=front_ends["strict"], window=WINDOW)


@pytest.fixture
def lenient(front_ends):
    return RenderingWorker(vllm=front_ends["lenient"], window=WINDOW)


@pytest.fixture(params=APIS)
def api(request):
    return Dialect(request.param)
