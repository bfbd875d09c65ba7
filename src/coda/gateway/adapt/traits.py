"""What one worker's model and chat template take, found out through routes of unmodified vLLM.

Nothing is asked until a request needs the answer, and no question runs the model.
"""

import contextlib
import re
from collections.abc import Awaitable, Callable, Collection
from functools import partial

import msgspec

from coda.gateway.adapt.conversation import Json
from coda.gateway.adapt.media import MODALITIES
from coda.gateway.net.link import Link, LinkError
from coda.gateway.request.protocols import Protocol, WorkerError
from coda.gateway.workers.worker import Worker

# These match from the start of a message. Other errors quote the request, and one user's text must
# not decide what the model is shown of another's.
_TEXT_ONLY = re.compile(r"[^\s'\"]+ is not a multimodal model\W*$")
_MEDIA_LIMIT = re.compile(r"At most (\d{1,9}) (image|audio|video)\(s\) may be provided")
_WHITE_PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGP4DwABAQEAsTj2"
    "FAAAAABJRU5ErkJggg=="
)
_WORDS = ("apple", "lemon", "melon", "olive", "peach", "mango")


class _Tokens(msgspec.Struct):
    token_strs: list[str] | None = None
    input_tokens: int | None = None


class Traits:
    """True of one run of a worker. After a restart it may serve another model."""

    def __init__(self, worker: Worker, timeout_s: float) -> None:
        self.epoch = worker.epoch
        self.media_limits: dict[str, int] = {}
        """The most items in one prompt, for each modality of which the worker has refused one."""
        self._link: Link = worker.link
        self._timeout_s = timeout_s
        card = next(iter(worker.models.values()), {})
        self._model = card["id"] if card.get("owned_by") == "vllm" else None
        self._answers: dict[str, bool] = {}

    def learn_from(self, refusal: str) -> None:
        if _TEXT_ONLY.match(refusal):
            self.media_limits = dict.fromkeys(MODALITIES, 0)
        elif match := _MEDIA_LIMIT.match(refusal):
            self.media_limits[match[2]] = int(match[1])

    async def check_images(self) -> None:
        """Some models, such as gpt-oss, are shown no image although vLLM accepts the request."""
        if "image" not in self.media_limits and await self._ask("image", self._drops_images):
            self.media_limits["image"] = 0

    async def kept_roles(self, protocol: Protocol, roles: Collection[str]) -> set[str]:
        """Those of `roles` whose later messages are known to stay in place in the prompt."""
        if protocol is Protocol.MESSAGES and not await self._ask("messages", self._passes_system):
            return set()
        return {role for role in roles if await self._ask(role, partial(self._keeps, role))}

    async def _ask(self, name: str, question: Callable[[], Awaitable[bool]]) -> bool:
        if self._model and name not in self._answers:
            with contextlib.suppress(LinkError):  # The next request asks again.
                self._answers[name] = await question()
        return self._answers.get(name, False)

    async def _keeps(self, role: str) -> bool:
        roles = ("user", "assistant", role, "user", "assistant", "user")
        messages = [_message("system", "Help."), *map(_message, roles, _WORDS)]
        return bool(re.search(".*".join(_WORDS), await self._render(messages), re.DOTALL))

    async def _passes_system(self) -> bool:
        """The Messages API has its own rule for joining later instructions to the first one."""
        question, path = _message("user", "Why?"), "/v1/messages/count_tokens"
        later = {"system": "Help.", "messages": [question, _message("system", "Plan.")]}
        joined = {"system": "Help.Plan.", "messages": [question]}
        counts = [(await self._post(path, request)).input_tokens for request in (later, joined)]
        return None not in counts and counts[0] != counts[1]

    async def _drops_images(self) -> bool:
        text = {"type": "text", "text": "Why?"}
        image = {"type": "image_url", "image_url": {"url": _WHITE_PIXEL}}
        shown = await self._render([_message("user", [text, image])])
        return bool(shown) and shown == await self._render([_message("user", [text])])

    async def _render(self, messages: list[Json]) -> str:
        """The prompt, or nothing if the worker refuses it."""
        answer = await self._post("/tokenize", {"messages": messages, "return_token_strs": True})
        return "".join(answer.token_strs or ())

    async def _post(self, path: str, request: Json) -> _Tokens:
        body = msgspec.json.encode({"model": self._model, **request})
        status, answer = await self._link.fetch(path, self._timeout_s, body)
        if status in (429, 502, 503, 504):
            raise LinkError(f"answers {path} with HTTP {status}")
        if status == 200:
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                return msgspec.json.decode(answer, type=_Tokens)
        self.learn_from(WorkerError(status, answer).message)
        return _Tokens()


def _message(role: str, content: object) -> Json:
    return {"role": role, "content": content}
