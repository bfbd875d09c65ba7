"""`coda`, with a light server in place of each worker's vLLM.

`python stand_in.py serve ...` is the real command, whose workers run `stand_in.py worker ...`.
"""

import asyncio
import json
import os
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path

from aiohttp import web

held = set()


def worker():
    from coda.fleet import local, shared_memory

    parser = ArgumentParser(allow_abbrev=False)
    for name in ("--host", "--port", "--refuse"):
        parser.add_argument(name)
    flags, _ = parser.parse_known_args()
    local.stop_with_supervisor()
    if flags.refuse:
        sys.exit(f"coda: {flags.refuse}")
    # As vLLM's engine is, this is a child that does not notice its parent's death.
    subprocess.Popen(["sleep", "600"], stdin=subprocess.DEVNULL)
    with shared_memory.engine_id():
        app = web.Application()
        app.router.add_get("/health", health)
        app.router.add_get("/about", about)
        app.router.add_get("/v1/models", models)
        app.router.add_post("/v1/completions", complete)
        web.run_app(app, host=flags.host, port=int(flags.port), shutdown_timeout=0.01)


async def health(request):
    return web.Response()


async def about(request):
    names = ("CODA_WORKER_KEY", "CODA_ADMIN_KEY", "HF_TOKEN", "CUDA_VISIBLE_DEVICES")
    env = {name: os.environ.get(name) for name in names}
    facts = {"pid": os.getpid(), "flags": sys.argv, "env": env, "num_open": len(held)}
    return web.json_response(facts)


async def models(request):
    return web.json_response({"data": [{"id": "stand-in", "max_model_len": 8192}]})


async def complete(request):
    """One token, and the last once the file that the prompt names is gone."""
    if request.headers.get("Authorization") != f"Bearer {os.environ['CODA_WORKER_KEY']}":
        raise web.HTTPUnauthorized
    hold = Path((await request.json())["prompt"])
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await response.write(token(None))
    await asyncio.sleep(0.2)  # Until the gateway has passed it on.
    held.add(id(request))
    while hold.exists():
        await asyncio.sleep(0.05)
    held.remove(id(request))
    await response.write(token("length") + b"data: [DONE]\n\n")
    return response


def token(finish_reason):
    choice = {"text": str(os.getpid()), "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice]})}\n\n".encode()


if __name__ == "__main__":
    if sys.argv[1] == "worker":
        worker()
    else:
        from coda.cli import main, serve

        serve.WORKER_ARGUMENTS = [__file__, "worker"]
        main.main()
