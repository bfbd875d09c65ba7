"""Replays a trace against a server, and computes the throughput and latencies that it saw."""
