"""Sockets, TLS, the HTTP link to a worker, and files that are watched for changes."""
