"""What a worker's API process does about prompts once it is up. Requests never wait for it."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from vllm import envs

from coda.engine.compat import prompt_path
from coda.engine.config import worker_settings
from coda.engine.guard import Guard
from coda.engine.log import logger
from coda.engine.prompts import template
from coda.engine.prompts.served_template import ServedTemplate
from coda.engine.prompts.tokenizer import FastTokenizer, Unsuitable
from coda.wire import TEMPLATE_LOG_PREFIX, Status, TemplateVerdict

STATUS_WAIT_S = 10.0


class FrontEnd(Collector):
    """Checks the chat template, and then puts the fast tokenizer in place if it passes its own
    check. Until then, prompts are tokenized as in stock vLLM. `state` is that of vLLM's app.
    """

    def __init__(self, state: Any) -> None:
        self._verdict = TemplateVerdict(detail="The check did not finish.")
        self._tokenizer: FastTokenizer | None = None
        self._num_prompts = Counter(fast=0, stock=0)
        self._preparing = asyncio.create_task(self._prepare(state))

    async def add_to(self, status: Status) -> Status:
        """Just after the start, this waits a little for the checks."""
        await asyncio.wait([self._preparing], timeout=STATUS_WAIT_S)
        mechanisms = {**status.mechanisms, "tokenizer": "fastokens" if self._tokenizer else "stock"}
        return msgspec.structs.replace(status, mechanisms=mechanisms, chat_template=self._verdict)

    def collect(self) -> Iterator[Metric]:
        about = "1 while prompts are tokenized with fastokens."
        yield GaugeMetricFamily("coda_worker_fast_tokenizer", about, bool(self._tokenizer))
        about = "While the fast tokenizer is on: prompts, by the tokenizer that encoded them."
        prompts = CounterMetricFamily("coda_worker_tokenized_prompts", about, labels=["tokenizer"])
        for name, count in self._num_prompts.items():
            prompts.add_metric([name], count)
        about = "Text that the fast tokenizer looked up in its cache."
        text = CounterMetricFamily("coda_worker_tokenizer_cache_bytes", about, labels=["result"])
        stats = self._tokenizer.cache_stats() if self._tokenizer else {}
        for result in ("hit", "miss"):
            text.add_metric([result], stats.get(f"{result}_bytes", 0))
        yield from (prompts, text)
        if (keeps := self._verdict.keeps_prefix) is not None:
            about = "0 if the chat template makes rounds compute their history again."
            yield GaugeMetricFamily("coda_worker_template_keeps_prefix", about, keeps)

    async def _prepare(self, state: Any) -> None:
        with Guard("Checking the chat template failed; serving on."):
            await self._check_template(state.online_renderer)
        with Guard("Starting the fast tokenizer failed; serving on with the model's own."):
            settings = worker_settings(state.engine_client.vllm_config)
            is_wanted = settings.policy.fast_tokenizer and not settings.observe
            # With that variable, the user has had vLLM replace the whole tokenizer.
            if is_wanted and not envs.VLLM_USE_FASTOKENS:
                await self._start_tokenizer(state.online_renderer.renderer)

    async def _check_template(self, online: Any) -> None:
        if online.renderer.tokenizer is None:
            self._verdict = TemplateVerdict(detail="The worker has no tokenizer.")
            return
        self._verdict = await template.check(await asyncio.to_thread(ServedTemplate, online))
        if self._verdict.keeps_prefix is False:
            logger.warning("%s %s", TEMPLATE_LOG_PREFIX, self._verdict.detail)

    async def _start_tokenizer(self, renderer: Any) -> None:
        try:
            if not prompt_path.tokenizes_plainly(renderer):
                raise Unsuitable("vLLM has code of its own for it")
            self._tokenizer = await asyncio.to_thread(FastTokenizer, renderer.tokenizer)
        except Unsuitable as reason:
            logger.info("Prompts stay with the model's own tokenizer: %s.", reason)
            return
        prompt_path.tokenize_with(renderer, self._tokenizer.encode, self._num_prompts)
