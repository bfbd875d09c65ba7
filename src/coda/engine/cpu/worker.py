"""vLLM's CPU worker, given the operators that it lacks."""

from typing import Any

import torch
from vllm import _cpu_ops
from vllm.model_executor.layers import utils, vocab_parallel_embedding
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.v1.worker.cpu_worker import CPUWorker

from coda.engine.compat.patches import patch
from coda.engine.cpu import batch_ops, linear, recurrent_ops, sampling_ops

OPERATORS = {
    "gather_block_table_cpu": batch_ops.gather_block_table,
    "compute_slot_mapping_cpu": batch_ops.compute_slot_mapping,
    "prepare_prefill_inputs_cpu": batch_ops.prepare_prefill_inputs,
    "prepare_pos_seq_lens_cpu": batch_ops.prepare_positions,
    "combine_sampled_and_draft_tokens_cpu": batch_ops.feed_sampled_tokens,
    "post_update_cpu": batch_ops.record_sampled_tokens,
    "get_prompt_logprobs_token_ids_cpu": batch_ops.next_prompt_tokens,
    "cpu_topk_sampling": sampling_ops.keep_top_k,
    "cpu_topp_sampling": sampling_ops.keep_top_p,
    "cpu_topk_topp_sampling": sampling_ops.keep_top_k_top_p,
    "gumbel_sample_cpu": sampling_ops.sample,
    "apply_logit_bias_cpu": sampling_ops.apply_logit_bias,
}
"""Relies on the runner looking these up in `vllm._cpu_ops` at each call, by position."""


class CodaCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        patch(_cpu_ops, **OPERATORS)
        patch(torch.ops._C, init_cpu_memory_env=lambda numa_nodes: None)
        patch(gdn_attention, cpu_gdn_attention_core=recurrent_ops.gated_delta)
        for module in (utils, vocab_parallel_embedding):
            patch(module, dispatch_cpu_unquantized_gemm=linear.dispatch)
        super().__init__(*args, **kwargs)

    def init_device(self) -> None:
        super().init_device()
        if self.speculative_config:
            from coda.engine.cpu.runner import DraftingRunner  # Not every vLLM can load it.

            self.model_runner = DraftingRunner(self.vllm_config, self.device)
