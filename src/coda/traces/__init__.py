"""Reads, describes and generates traces: the lengths and timings of coding agents' requests."""
