"""Each coding agent's settings, for `coda connect` and for the route `/connect`."""
