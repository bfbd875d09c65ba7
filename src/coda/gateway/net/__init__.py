"""Connections to clients and to workers, TLS, and files that are watched for changes."""
