"""All code that touches vLLM: what runs inside a worker, and what starts or simulates one."""
