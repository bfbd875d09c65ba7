"""A scripted worker that takes, refuses and renders each request with real vLLM."""

from dataclasses import dataclass, field

from aiohttp import web

from tests.gateway.answers import MESSAGES
from tests.gateway.mocks import MockWorker

JSON = {"Content-Type": "application/json"}
COUNT_TOKENS = f"{MESSAGES}/count_tokens"


@dataclass(eq=False)
class RenderingWorker(MockWorker):
    """Its script gets only what vLLM accepts, with the prompt's ids in `seen.tokens`."""

    vllm: object = None
    """From `testkit.renderer`."""
    models: list = field(default_factory=lambda: [{"id": "mock", "owned_by": "vllm"}])
    refusals: list[str] = field(default_factory=list)
    num_questions: int = 0

    async def prompt_of(self, seen):
        request = {"model": "mock", "tokens": seen.tokens}
        return (await self.vllm.post("/detokenize", json=request)).json()["prompt"]

    async def _handle(self, request):
        if request.path not in ("/tokenize", COUNT_TOKENS):
            return await super()._handle(request)
        self.num_questions += 1
        body = await request.content.read()
        if request.path == "/tokenize":
            return _as_response(await self.vllm.post("/tokenize", content=body, headers=JSON))
        # Without an engine, vLLM has no such route.
        body = b'{"max_tokens": 1,' + body.lstrip()[1:]
        answer = await self.vllm.post(f"{MESSAGES}/render", content=body, headers=JSON)
        if answer.is_error:
            return _as_response(answer)
        return web.json_response({"input_tokens": len(answer.json()["token_ids"])})

    async def _play(self, seen):
        path = f"{seen.request.path}/render"
        answer = await self.vllm.post(path, content=seen.body, headers=JSON)
        if answer.is_error:
            self.refusals.append(answer.text)
            return _as_response(answer)
        seen.tokens = answer.json()["token_ids"]
        return await super()._play(seen)


def _as_response(answer):
    return web.Response(status=answer.status_code, body=answer.content, headers=JSON)
