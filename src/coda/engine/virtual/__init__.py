"""A worker with no model: the real scheduler and tiers, with time taken from a setup."""
