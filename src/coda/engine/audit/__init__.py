"""Checks that KV stored under memory pressure equals the KV that a fresh computation gives."""
