"""What runs inside vLLM. No other package imports it."""
