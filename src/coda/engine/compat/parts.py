"""The parts of Coda that can be off on their own, and where each one touches vLLM.

A seam is a name in vLLM that Coda's code uses and that another release may lack.
`scripts/record_seams.py` finds each part's seams in its `code`, and writes them to `seams.json`.
"""

from typing import NamedTuple


class Part(NamedTuple):
    fallback: str
    """What a worker does while the part is off."""
    code: str
    """Modules of `coda.engine`. `module:name` takes one function from its module's part."""
    classes: str
    """The classes of vLLM whose objects that code handles, beyond `COMMON`."""
    needs: tuple[str, ...] = ("scheduler",)


COMMON = (
    "VllmConfig ParallelConfig Request SchedulerOutput NewRequestData KVCacheManager KVCacheConfig "
    "BlockPool BlockHashToBlockMap KVCacheBlock KVCacheBlocks FreeKVCacheBlockQueue LRUCachePolicy"
)
PARTS = {
    "scheduler": Part(
        "the worker is stock vLLM",
        "scheduler controller mechanism eviction config compat.view compat.kv_groups kv.layout "
        "kv.sessions kv.shrink admission.queue admission.frontier admission.residency "
        "admission.state_costs drafts.eligibility drafts.sizing",
        "Scheduler ModelRunnerOutput RequestQueue KVCacheCoordinator HybridKVCacheCoordinator "
        "SingleTypeKVCacheManager SamplingParams",
        needs=(),
    ),
    "admission": Part(
        "requests start in vLLM's own order",
        "admission.admitter admission.gates admission.slo_gate",
        "",
    ),
    "dram": Part(
        "KV that leaves the GPU is computed again",
        "tiers.spec tiers.stack tiers.dram tiers.fingerprint compat.offloading compat.store_order",
        "OffloadingConnector OffloadingConnectorScheduler SchedulerOffloadConfig "
        "GroupOffloadConfig OffloadingConfig OffloadingGroupConfig TieringOffloadingSpec "
        "TieringOffloadingManager CPUPrimaryTierOffloadingManager SharedOffloadRegion ChunkStatus "
        "OffloadingConnectorMetadata OffloadingConnectorWorker WorkerWrapperBase "
        "ReqContext",
    ),
    "disk": Part(
        "neither the disk nor other workers' DRAM is used",
        "tiers.secondary compat.cascades compat.offloading:tier_request_context",
        "SecondaryTierManager TieringOffloadingManager TransferJob JobResult ReqContext "
        "RequestState",
        needs=("dram",),
    ),
    "pauses": Part("no request is paused", "admission.pauser", "", needs=("admission", "dram")),
    "classes": Part(
        "background requests are served like any other, and the gateway holds them back",
        "admission.classes admission.lanes compat.batch",
        "Scheduler",
        needs=("admission",),
    ),
    "prefetch": Part(
        "KV is read only at admission", "admission.prefetch", "OffloadingConnector", needs=("disk",)
    ),
    "remote": Part(
        "no KV is fetched from other hosts, and no session is handed over",
        "tiers.remote.tier tiers.remote.exchange tiers.remote.inbox tiers.remote.outbox "
        "admission.fetcher admission.adopter admission.prices compat.nixl_progress",
        "SecondaryTierManager TieringOffloadingManager TransferJob JobResult ReqContext "
        "OffloadingConfig OffloadingParallelConfig",
        needs=("disk",),
    ),
    "reclaim": Part(
        "eviction is vLLM's own LRU",
        "kv.reclaim compat.offloading:evictable_in_order compat.offloading:mark_used",
        "",
    ),
    "hybrid": Part(
        "models with windowed or recurrent layers get vLLM's own admission and no tiers",
        "admission.hybrid compat.kv_groups:describe compat.kv_groups:state_specs "
        "compat.kv_groups:reads_only_the_end",
        "KVCacheGroup MambaSpec SingleTypeKVCacheManager GroupOffloadConfig",
        needs=("dram",),
    ),
    "lora": Part(
        "--enable-lora turns the tiers off", "kv.adapters", "EngineCore LoRARequest kv_cache_utils"
    ),
    "observing": Part(
        "an observing worker still restores KV from its tiers",
        "compat.offloading:allow_reads",
        "OffloadingConnectorScheduler",
        needs=("dram",),
    ),
    "waits": Part(
        "waits are not explained, and no request's GPU time or final counts are reported",
        "admission.waits admission.accounts",
        "PrefillStats OffloadingConnector",
    ),
    "drafts": Part(
        "only your own --speculative-config speculates",
        "drafts.gpu drafts.backend compat.speculation",
        "SuffixSpeculator SuffixSpeculatorConfig BeamSearchParams InputBatch ModelConfig "
        "MambaHybridModelState TritonAttentionImpl",
    ),
    "telemetry": Part(
        "the gateway routes to the worker as to stock vLLM, and `coda switch` cannot reach it",
        "control.front control.telemetry control.switching control.watchdog attention.report",
        "EngineCore AsyncLLM AttentionGroup AsyncMPClient BackgroundResources WorkerBase",
    ),
    "prompts": Part(
        "each prompt is tokenized and hashed in full, and the chat template is not checked",
        "compat.prompt_path prompts.front_end prompts.served_template prompts.hashes",
        "AsyncLLM BaseHfRenderer OnlineRenderer TokenizeParams core",
        needs=("telemetry",),
    ),
    "attention": Part(
        "attention on a GPU is vLLM's own",
        "attention.gpu attention.gpu_worker attention.selection attention.coverage "
        "attention.steps attention.trial compat.attention_layers",
        "CommonAttentionMetadata AttentionMetadataBuilder AttentionSpec TritonAttentionImpl "
        "TritonAttentionMetadata WorkerBase",
    ),
}
"""A part comes after those that it needs."""
