"""Starting and watching workers."""

MAX_WORKERS = 256
FLEET_PATH = "/admin/fleet"
"""On the gateway, under `coda serve --ray`. GET: the workers. PUT: their number."""
