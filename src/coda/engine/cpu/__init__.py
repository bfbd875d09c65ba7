"""A vLLM platform for machines without a GPU, on the official wheel."""
