"""Paged attention: a plan per step, a run per layer."""
