"""Starting vLLM with Coda: flags, model defaults and profiling."""
