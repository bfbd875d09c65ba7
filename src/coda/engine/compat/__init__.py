"""What depends on the release of vLLM: versions, patches and uses of its private parts."""
