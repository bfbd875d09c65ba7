"""Measures a configuration's costs on the real engine, in this process."""

import os
import random
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.usage.usage_lib import UsageContext
from vllm.v1.request import Request, RequestStatus

from coda.costs import profile as profiles
from coda.costs.curve import Curve
from coda.costs.decode import DecodeCosts, DraftingCosts
from coda.costs.profile import DraftProfile, Profile
from coda.costs.setup import Capacity
from coda.costs.state import PrefillCosts
from coda.engine.attention.profiler import profile_attention
from coda.engine.attention.protocol import RestOfStep
from coda.engine.config import configuration, requested_graph_mode, worker_settings
from coda.engine.start import drafters
from coda.errors import UserError
from coda.settings import home

MAX_TOKENS = 131_072
SMALLEST_PREFILL = 16
NEW_TOKENS_ON_CONTEXT = (16, 256, 2048)
POLL_S = 1e-4
PASSES_S = 60
"""Prefill and decode are measured in turns for this long. A machine's speed wanders, and a slow
spell must fall on all sizes alike."""


def in_process_engine(args: Namespace) -> LLMEngine:
    """An engine in this process, with the same defaults that vLLM gives a server."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    drafters.add_to(args)
    return LLMEngine.from_engine_args(
        EngineArgs.from_cli_args(args), UsageContext.OPENAI_API_SERVER
    )


@contextmanager
def running(args: Namespace) -> Iterator[LLMEngine]:
    """An engine in this process, which afterwards can start another."""
    try:
        engine = in_process_engine(args)
        try:
            yield engine
        finally:
            engine.engine_core.shutdown()
    finally:
        cleanup_dist_env_and_memory()


class Profiler:
    def __init__(self, engine: LLMEngine, quick: bool, report: Callable[[str], None]) -> None:
        self._engine, self._quick, self._report = engine, quick, report
        self._config = engine.vllm_config
        self._scheduler = engine.engine_core.engine_core.scheduler
        self._drafter = worker_settings(self._config).drafter
        self._random, self._ids = random.Random(), count()
        self._slow_prefill_ms = (
            300 if quick else 8_000
        )  # Prefills stop growing once one is this slow.

    @property
    def default_path(self) -> Path:
        return profiles.stored_path(home() / "profiles", configuration(self._config))

    def run(self) -> Profile:
        self._prefill_ms(self._tokens(SMALLEST_PREFILL * 4))  # Warm-up.
        samples, short, long = [], [], []
        deadline = time.perf_counter() + (0 if self._quick else PASSES_S)
        while True:
            cold, context = self._cold_prefills()
            samples += cold + self._warm_prefills(context)
            self._report("Decode steps")
            short += self._short_decodes()
            long += self._long_decodes(len(context))
            if time.perf_counter() > deadline:
                break
        tiers = self._scheduler.coda.tiers
        restore = load = None
        if tiers:
            self._report("Restoring from DRAM")
            restore = self._transfer_curve(context, from_disk=False)
        if tiers and tiers.disk:
            self._report("Loading from disk")
            load = self._transfer_curve(context, from_disk=True)
        self._report("Attention")
        prefill, decode = PrefillCosts.fit(samples), DecodeCosts.fit(short, long)
        has_full_graphs = requested_graph_mode(self._config).has_full_cudagraphs()
        rest = RestOfStep(decode.rows, prefill.tokens, has_full_graphs)
        attention, *_ = self._engine.collective_rpc(profile_attention, args=(self._quick, rest))
        return Profile(
            configuration=configuration(self._config),
            prefill=prefill,
            restore=restore,
            load=load,
            attention=attention,
            decode=decode,
            capacity=self._capacity(),
        )

    def time_drafts(self, plain: Profile) -> DraftProfile | None:
        """On an engine that was started with Coda's drafter. None for any other engine."""
        if not self._drafter:
            return None
        self._report("Decode steps with drafts")
        most = self._config.num_speculative_tokens
        self._decode_ms([self._tokens(4)])  # Warm-up.
        short, long = self._short_decodes(), self._long_decodes(int(plain.prefill.tokens.sizes[-1]))
        costs = DraftingCosts.fit_drafts(plain.decode, most, short, long)
        return DraftProfile(self._drafter, most, costs)

    def _cold_prefills(self) -> tuple[list[tuple[int, int, float]], list[int]]:
        """Time prompts of doubling sizes with nothing cached. Also returns the longest prompt."""
        model_len, block_size = self._config.model_config.max_model_len, self._scheduler.block_size
        if model_len < 4 * block_size:
            raise UserError(f"Profiling needs a --max-model-len of {4 * block_size} or more.")
        samples, size, longest = [], SMALLEST_PREFILL, min(MAX_TOKENS, model_len * 3 // 4)
        while True:
            self._report(f"Prefill of {size:,} tokens")
            prompt = self._tokens(size)
            samples.append((size, 0, self._prefill_ms(prompt)))
            if size == longest or (
                samples[-1][2] > self._slow_prefill_ms and size >= 8 * block_size
            ):
                return samples, prompt
            size = min(2 * size, longest)

    def _warm_prefills(self, context: list[int]) -> list[tuple[int, int, float]]:
        block_size, samples = self._scheduler.block_size, []
        room = self._config.model_config.max_model_len - len(context) - 1
        sizes = sorted({min(size, room, len(context) // 2) for size in NEW_TOKENS_ON_CONTEXT})
        for length in (len(context), len(context) // 2):
            length -= length % block_size
            for size in sizes:
                self._report(f"Prefill of {size:,} tokens after {length:,}")
                self._prefill_ms(
                    [*context[:length], 0]
                )  # Caches the context again if it was evicted.
                prompt = context[:length] + self._tokens(size)
                samples.append((size, length, self._prefill_ms(prompt)))
        return samples

    def _transfer_curve(self, context: list[int], *, from_disk: bool) -> Curve | None:
        """Time KV's move from disk to DRAM, or from DRAM to the GPU, from a request's arrival."""
        tiers, samples = self._scheduler.coda.tiers, []
        num_chunks = min(len(context), tiers.dram_tokens // 2) // tiers.chunk_tokens
        while num_chunks:
            prompt = [*context[: num_chunks * tiers.chunk_tokens], 0]
            for _ in range(3):
                self._prefill_ms(prompt)
                self._engine.engine_core.reset_prefix_cache(False, from_disk)
                request = self._submit(prompt)
                started = time.perf_counter()
                while request.status is RequestStatus.WAITING:
                    self._step()
                was_loaded = request.status is RequestStatus.WAITING_FOR_REMOTE_KVS
                num_bytes = tiers.num_bytes(request.num_computed_tokens)
                while not from_disk and tiers.queued_restore_bytes:
                    self._step()
                if was_loaded:
                    samples.append((num_bytes, (time.perf_counter() - started) * 1e3))
                self._drain()
            num_chunks //= 2
        return Curve.fit(samples) if samples else None

    def _decode_limits(self) -> tuple[int, int]:
        """The largest batch to try, and the number of tokens that the KV cache holds."""
        capacity = self._capacity()
        room = capacity.gpu_bytes // capacity.kv_bytes_per_token
        most_rows = min(8 if self._quick else 32, capacity.max_num_seqs)
        return max(1, min(most_rows, room // (4 * capacity.block_size + 64))), room

    def _short_decodes(self) -> list[tuple[int, float]]:
        most_rows, _ = self._decode_limits()
        counts = [rows for rows in (1, 2, 4, 8, 16, 32) if rows <= most_rows]
        return [(rows, self._decode_ms([self._tokens(4) for _ in range(rows)])) for rows in counts]

    def _long_decodes(self, longest: int) -> list[tuple[list[int], float]]:
        most_rows, room = self._decode_limits()
        rows = min(most_rows, 6)
        length = min(longest // 2, room * 2 // 3 // rows)
        prompts = [self._tokens(length) for _ in range(rows)]
        mixed = [prompt[: length >> i % 4] for i, prompt in enumerate(prompts)]
        halves = [prompt[: length // 2] for prompt in prompts]
        batches = [prompts, halves, mixed, prompts[: (rows + 1) // 2], prompts[:1]]
        return [([len(prompt) for prompt in batch], self._decode_ms(batch)) for batch in batches]

    def _decode_ms(self, prompts: list[list[int]]) -> float:
        """The mean time of a step once all the prompts decode, so that slow steps count too."""
        num_steps = 8 if self._quick else 48
        for prompt in prompts:
            self._prefill_ms(prompt)
        requests = [self._submit(prompt, num_steps + len(prompts) + 4) for prompt in prompts]
        while not all(request.num_output_tokens > 1 for request in requests):
            self._decode_step()
        started, steps = time.perf_counter(), 0
        while not steps or not any(request.is_finished() for request in requests):
            self._decode_step()
            steps += 1
        elapsed_ms = (time.perf_counter() - started) * 1e3
        self._drain()
        return elapsed_ms / steps

    def _decode_step(self) -> None:
        """Under Coda's drafter every row verifies all its drafts, as it does on a GPU anyway."""
        if self._drafter and not self._config.scheduler_config.async_scheduling:
            for request in self._scheduler.running:
                if not request.is_prefill_chunk:
                    request.spec_token_ids = [0] * self._config.num_speculative_tokens
        self._engine.step()

    def _capacity(self) -> Capacity:
        scheduler, config = self._scheduler, self._config
        tiers, kv_config = scheduler.coda.tiers, scheduler.kv_cache_config
        if tiers and tiers.bytes_per_token:
            token_bytes = int(tiers.bytes_per_token)
        else:
            page_bytes = sum(group.page_size_bytes for group in kv_config.kv_cache_groups)
            token_bytes = page_bytes * config.parallel_config.world_size // scheduler.block_size
        return Capacity(
            block_size=scheduler.block_size,
            kv_bytes_per_token=token_bytes,
            gpu_bytes=kv_config.num_blocks * scheduler.block_size * token_bytes,
            dram_bytes=tiers.dram_tokens * token_bytes if tiers else 0,
            disk_bytes=tiers.disk.max_bytes if tiers and tiers.disk else 0,
            max_model_len=config.model_config.max_model_len,
            max_num_batched_tokens=config.scheduler_config.max_num_batched_tokens,
            max_num_seqs=config.scheduler_config.max_num_seqs,
        )

    def _prefill_ms(self, prompt: list[int]) -> float:
        request = self._submit(prompt)
        started = time.perf_counter()
        while not request.is_finished():
            self._engine.step()
        elapsed_ms = (time.perf_counter() - started) * 1e3
        self._drain()
        return elapsed_ms

    def _submit(self, prompt: list[int], max_tokens: int = 1) -> Request:
        params = SamplingParams(
            temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False
        )
        self._engine.add_request(str(next(self._ids)), {"prompt_token_ids": prompt}, params)
        return next(reversed(self._scheduler.requests.values()))

    def _step(self) -> None:
        self._engine.step()
        time.sleep(POLL_S)  # Copying threads need the GIL now and then.

    def _drain(self) -> None:
        while self._scheduler.has_requests():
            self._step()

    def _tokens(self, size: int) -> list[int]:
        vocabulary = self._config.model_config.get_vocab_size()
        return self._random.choices(range(1, vocabulary // 2), k=size)
