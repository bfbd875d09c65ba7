"""The tiers below the GPU, on vLLM's offloading: DRAM, the DRAM of peers, and disk."""
