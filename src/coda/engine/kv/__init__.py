"""The KV cache on the GPU: its layout, which session owns which block, and what is evicted."""
