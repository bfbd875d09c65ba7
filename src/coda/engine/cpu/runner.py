"""vLLM's CPU model runner, with drafts.

A decoding row holds its last token and then its drafts. The sampler draws a token after each of
them, just as it would in so many plain steps, and the row keeps those up to the first draw that
differs from the next draft. A draw depends only on the seed and the position, so drafts change
neither greedy output nor the output for a seed. The KV of a rejected draft lies beyond the
request's length, where the next step overwrites it.
"""

import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.cpu.input_batch import BatchReqState, InputBatch
from vllm.v1.worker.cpu.sampler import CPUTraceReplayState, SamplerOutput
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from coda.engine.config import worker_settings
from coda.engine.cpu import rollback
from coda.engine.cpu.drafter import Drafter
from coda.engine.drafts.scopes import Tags
from coda.engine.guard import Guard


class DraftingRunner(StandaloneCPUModelRunner):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self._drafter = Drafter(
            vllm_config.speculative_config,
            Tags(self.max_num_reqs, self.vocab_size),
            cuts=worker_settings(vllm_config).policy.drafts.size_drafts,
        )
        self._guard = Guard("Drafting failed; serving on without drafts.")
        self._drafts: list[list[int]] = []
        """Of each row of the running step."""
        self._decoding: list[str] = []
        """The requests that the last step gave a token."""
        self._started_s = 0.0
        self._tokens = self.req_states.all_token_ids.numpy()
        self._lengths = self.req_states.total_len.numpy()

    @property
    def is_drafter_sound(self) -> bool:
        return self._guard.is_sound

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self.structured_outputs_worker.mask_stride = 1 + self.vllm_config.num_speculative_tokens
        if self.sampler.trace_replay_state:
            self.sampler.trace_replay_state = _TraceReplay(self.req_states)

    def finish_requests(self, step: SchedulerOutput) -> None:
        states = self.req_states
        for name in sorted(step.finished_req_ids & states.req_id_to_index.keys()):
            slot = states.req_id_to_index[name]
            with self._guard:
                self._drafter.remember(slot, self._history(slot), int(states.prompt_len_np[slot]))
        super().finish_requests(step)

    def add_requests(self, step: SchedulerOutput) -> None:
        super().add_requests(step)
        for new in step.scheduled_new_reqs:
            with self._guard:
                self._drafter.add_request(self.req_states.req_id_to_index[new.req_id], new)

    def prepare_inputs(self, step: SchedulerOutput, rows: BatchReqState) -> InputBatch:
        """Where a row has drafts, ask for logits after each of its tokens."""
        self._started_s = time.perf_counter()
        batch = super().prepare_inputs(step, rows)
        self._drafts = [step.scheduled_spec_decode_tokens.get(name, []) for name in batch.req_ids]
        rollback.begin([row for row, drafts in enumerate(self._drafts) if drafts])
        if not any(self._drafts):
            return batch
        counts = np.array([1 + len(drafts) for drafts in self._drafts])
        bounds = np.append(0, counts.cumsum()).astype(np.int32)
        depths = np.arange(bounds[-1]) - bounds[:-1].repeat(counts)
        firsts = batch.query_start_loc_np[1:] - counts
        input_ids, positions = batch.input_ids.numpy(), batch.positions.numpy()
        places = firsts.repeat(counts) + depths
        input_ids[firsts] = self._tokens[batch.idx_mapping_np, positions[firsts]]
        # vLLM may pad a row with drafts of -1, which no draw equals.
        input_ids[places[depths > 0]] = [max(0, token) for row in self._drafts for token in row]
        return replace(
            batch,
            logits_indices=torch.from_numpy(places),
            cu_num_logits=torch.from_numpy(bounds),
            cu_num_logits_np=bounds,
            expanded_idx_mapping=torch.from_numpy(batch.idx_mapping_np.repeat(counts)),
            expanded_local_pos=torch.from_numpy(depths.astype(np.int32)),
        )

    def sample(
        self, hidden_states: torch.Tensor, batch: InputBatch, grammar: GrammarOutput | None
    ) -> tuple[SamplerOutput, torch.Tensor, torch.Tensor]:
        if isinstance(trace := self.sampler.trace_replay_state, _TraceReplay):
            trace.batch = batch
        output, num_sampled, num_rejected = super().sample(hidden_states, batch, grammar)
        if any(self._drafts):
            self._verify(output, batch)
            rollback.keep(self, batch, num_sampled.tolist())
        gained = num_sampled.tolist()
        self._decoding = [name for name, count in zip(batch.req_ids, gained, strict=True) if count]
        if not batch.has_prefill:
            with self._guard:
                self._drafter.price.observe(
                    num_rows=batch.num_reqs,
                    context_tokens=int(batch.num_computed_tokens_np.sum()),
                    num_drafts=batch.num_tokens - batch.num_reqs,
                    num_gained=sum(gained),
                    time_s=time.perf_counter() - self._started_s,
                )
        return output, num_sampled, num_rejected

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        """The scheduler asks after each step, and sends back the drafts that it wants verified."""
        names, self._decoding = self._decoding, []
        if self._guard.is_sound:
            with self._guard:
                slots = [self.req_states.req_id_to_index[name] for name in names]
                drafts = [self._drafter.propose(slot, self._history(slot)) for slot in slots]
                return DraftTokenIds(names, drafts)
        return None

    def _verify(self, output: SamplerOutput, batch: InputBatch) -> None:
        """Turn one draw for each token into each row's accepted tokens."""
        draws, starts = output.sampled_token_ids.view(-1).tolist(), batch.cu_num_logits_np[:-1]
        tokens = np.full((batch.num_reqs, 1 + max(map(len, self._drafts))), -1)
        num_sampled, num_rejected = output.num_sampled.numpy(), output.num_rejected.numpy()
        for row, (start, drafts) in enumerate(zip(starts.tolist(), self._drafts, strict=True)):
            right = 0
            while right < len(drafts) and draws[start + right] == drafts[right]:
                right += 1
            tokens[row, : right + 1] = draws[start : start + right + 1]
            num_sampled[row] += right
            num_rejected[row] -= right
        output.sampled_token_ids = torch.from_numpy(tokens)
        if output.num_nans is not None:
            output.num_nans = torch.from_numpy(np.add.reduceat(output.num_nans.numpy(), starts))

    def _history(self, slot: int) -> np.ndarray:
        history: np.ndarray = self._tokens[slot, : self._lengths[slot]]
        return history


class _TraceReplay(CPUTraceReplayState):
    """For `--enable-trace-replay`, where a request dictates its output. vLLM's own class handles
    one draw a row.
    """

    batch: InputBatch

    def apply_trace(self, sampled: torch.Tensor, idx_mapping: torch.Tensor) -> None:
        states, slots = self.req_states, self.batch.expanded_idx_mapping.numpy()
        num_output = states.total_len.numpy()[slots] - states.prompt_len_np[slots]
        places = num_output + self.batch.expanded_local_pos.numpy()
        given = places < self.trace_len.numpy()[slots]
        sampled.numpy()[given] = self.trace_token_ids.numpy()[slots[given], places[given]]
