"""vLLM's suffix drafter for GPUs, run on tagged token ids. `scopes.py` says why."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator
from vllm.v1.worker.gpu.states import RequestState

from coda.engine.drafts.scopes import NO_TAG, Tags


class ScopedSuffixSpeculator(SuffixSpeculator):
    """vLLM's kernels read the runner's own table of token ids. A tagged copy of it could take a
    gigabyte, so the tags are added in place before those kernels and subtracted after them. All of
    that is queued on the runner's stream, and never waits for the GPU.
    """

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        super().__init__(vllm_config, device, req_states)
        self._tags = Tags(self.max_num_reqs, vllm_config.model_config.get_vocab_size())

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        if self._tags.assign(req_index, new_req_data):
            self.reset_state()
        super().add_request(req_index, new_req_data)

    def on_requests_finished(self, finished_req_ids: Iterable[str]) -> None:
        slots, tags = self.req_states.req_id_to_index, self._tags.by_slot
        kept = [name for name in finished_req_ids if name in slots and tags[slots[name]] != NO_TAG]
        if kept:
            with self._tagged([slots[name] for name in kept], self.max_model_len):
                super().on_requests_finished(kept)

    @torch.inference_mode()
    def propose(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("dummy_run"):
            return super().propose(input_batch, *args, **kwargs)
        # The step has sampled one token beyond those that it computed.
        longest = int(input_batch.seq_lens_cpu_upper_bound[: input_batch.num_reqs].max()) + 1
        with self._tagged(input_batch.idx_mapping_np.tolist(), longest):
            drafts = super().propose(input_batch, *args, **kwargs)
        return drafts.bitwise_and_(self._tags.token_mask)

    @contextmanager
    def _tagged(self, slots: Sequence[int], num_tokens: int) -> Iterator[None]:
        """Tag the first `num_tokens` of each of these slots."""
        table = self.req_states.all_token_ids.gpu[:, :num_tokens]
        both = [*slots, *self._tags.by_slot[list(slots)].tolist()]
        rows, tags = async_tensor_h2d(both, self.device, torch.int32).view(2, -1)
        tags = tags[:, None].expand(-1, table.shape[1])
        table.index_add_(0, rows, tags)
        try:
            yield
        finally:
            table.index_add_(0, rows, tags, alpha=-1)
