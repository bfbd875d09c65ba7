"""Tiers whose chunks are larger than a real worker's, which makes a simulation much faster.

Most of a simulation's time goes into the tiers' work for each chunk. Larger chunks move the same
bytes, but a restored request has lost the last, partial one and must compute it again. A real
worker would have lost only a partial block, so the difference takes no time here.
"""

from vllm.v1.request import Request

from coda.costs.setup import Setup
from coda.wire import session_of


class CoarseChunks:
    def __init__(self, setup: Setup) -> None:
        self._block_tokens = setup.capacity.block_size
        self._chunk_tokens = setup.blocks_per_chunk * self._block_tokens
        self._has_checkpoints = bool(setup.layout and setup.layout.request_bytes)
        self._resumes_at: dict[str | None, int] = {}  # By session, on a real worker.

    def free_tokens(self, request: Request, start: int) -> int:
        """How many tokens from `start` on a real worker would not compute. Call it in each step
        that has scheduled the request.
        """
        session = session_of(request.session_id)
        resumes_at = self._resumes_at.get(session, 0)
        if not request.is_prefill_chunk:
            end = request.num_prompt_tokens if self._has_checkpoints else request.num_tokens
            self._resumes_at[session] = end - end % self._block_tokens
        is_in_last_chunk = 0 < resumes_at - start <= resumes_at % self._chunk_tokens
        return min(resumes_at, request.num_computed_tokens - 1) - start if is_in_last_chunk else 0
