"""A replay's context as block hashes alone: the simulated twin of `bench.prompts.Context`."""

from itertools import count

from coda.bench.workload import Step


class Conversation:
    def __init__(self, system_tokens: int, block_size: int, replay: int) -> None:
        self._system_tokens, self._block_size = system_tokens, block_size
        self.replay = replay
        self._prefix, self._serial = (replay + 1).to_bytes(4), count()
        self.block_hashes: list[bytes] = []
        self._num_tokens = 0

    def new_hash(self) -> bytes:
        return self._prefix + next(self._serial).to_bytes(4)

    def advance(self, step: Step) -> int:
        """Makes `block_hashes` the step's prompt. Returns how many of its tokens are new."""
        is_first, size = not self._num_tokens, self._block_size
        if is_first or step.after_compaction:
            self._num_tokens = self._system_tokens
            self.block_hashes = [i.to_bytes(8) for i in range(self._system_tokens // size)]
        kept = min(self._num_tokens, step.prompt_tokens)
        added = (self.new_hash() for _ in range(kept // size, step.prompt_tokens // size))
        self.block_hashes = [*self.block_hashes[: kept // size], *added]
        self._num_tokens = step.prompt_tokens + step.output_tokens
        return step.prompt_tokens if is_first else step.prompt_tokens - kept
