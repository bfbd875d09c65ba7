"""Speculation: vLLM drafts and verifies, and Coda says whose text a draft may come from."""
