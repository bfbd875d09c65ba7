"""Starting vLLM with Coda: its flags, its environment and the defaults for a model."""
