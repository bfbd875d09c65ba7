"""Starts workers, on this host or on Ray, and replaces those that fail."""

MAX_WORKERS = 256
FLEET_PATH = "/admin/fleet"
"""A route of the gateway under `coda serve --ray`. GET lists the workers; PUT sets their number."""
RESTART_PATH = "/admin/restart"
"""A route of the gateway under `coda serve`. POST restarts `?worker=URL` at once, undrained."""
