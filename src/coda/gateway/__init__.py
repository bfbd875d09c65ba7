"""The HTTP server that clients call. It routes each request to a worker, and relays the answer."""
