"""Paged decode attention on the GPU."""
