"""vLLM's own front end in this process, with no engine behind it.

It validates a request of any of the three APIs and renders it to tokens, as a worker would.
"""

from pathlib import Path

import httpx


async def start(model: Path, *flags: str) -> httpx.AsyncClient:
    """A client of what `vllm launch render` serves. A request goes to its API's path + /render."""
    from vllm import AsyncEngineArgs
    from vllm.config import VllmConfig
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.entrypoints.launchers.app import build_app
    from vllm.entrypoints.launchers.render.app_state import init_render_app_state
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    args = make_arg_parser(FlexibleArgumentParser()).parse_args([f"--model={model}", *flags])
    config = VllmConfig(model_config=AsyncEngineArgs.from_cli_args(args).create_model_config())
    app = build_app(args, ("render",))
    await init_render_app_state(config, app.state, args)
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    return httpx.AsyncClient(transport=transport, base_url="http://vllm")
