"""Coda's side of vLLM: the plugin's parts, and how a worker is started. Only this imports vLLM."""
