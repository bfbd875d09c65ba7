"""vLLM's tiering, with chunks sized for long contexts and a way to copy without a GPU."""

from dataclasses import replace

from vllm.platforms import current_platform
from vllm.v1.kv_offload.base import CanonicalKVCaches, OffloadingWorker
from vllm.v1.kv_offload.config import OffloadingConfig
from vllm.v1.kv_offload.cpu.shared_offload_region import REGION_SEGMENTS, SharedOffloadRegion
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

from coda.engine.compat import store_order
from coda.errors import UserError
from coda.settings import format_size

LONG_CONTEXT_TOKENS = 32_768
CHUNK_TOKENS = 256
"""The scheduler handles each chunk in Python: 100,000 tokens should be 400 of them, not 6,000."""


class CodaTieringSpec(TieringOffloadingSpec):
    def __init__(self, config: OffloadingConfig) -> None:
        group, *others = config.groups
        windowed = group.sliding_window_size_in_chunks is not None
        if config.model.max_model_len > LONG_CONTEXT_TOKENS and not (others or windowed):
            blocks_per_chunk = max(
                config.cache.blocks_per_chunk, CHUNK_TOKENS // group.tokens_per_block
            )
            config = replace(config, cache=replace(config.cache, blocks_per_chunk=blocks_per_chunk))
        super().__init__(config)
        if self.num_chunks < 1:
            raise UserError(
                f"--dram holds no chunk of this model's KV ({format_size(self.kv_bytes_per_chunk)} "
                "a worker). Give more, or 0 to serve without the DRAM tier."
            )

    def get_worker(self, kv_caches: CanonicalKVCaches) -> OffloadingWorker:
        store_order.install()  # Here, because every worker process gets here, whatever its class.
        if not current_platform.is_cpu():
            return super().get_worker(kv_caches)
        from coda.engine.cpu.host_copy import HostCopyWorker

        region = SharedOffloadRegion(
            engine_id=self.config.engine_id,
            num_chunks=self.num_chunks,
            rank=0 if self.replicated_layout else self.config.parallel.rank,
            kv_bytes_per_chunk=self.kv_bytes_per_chunk,
            cpu_page_size=self.cpu_page_size_per_worker,
            num_segments=REGION_SEGMENTS,
        )
        return HostCopyWorker(kv_caches, region, self.blocks_per_chunk)
