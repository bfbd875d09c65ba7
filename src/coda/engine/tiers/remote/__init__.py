"""The KV of other hosts, fetched through vLLM's `p2p` tier and NIXL."""
