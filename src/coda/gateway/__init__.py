"""The HTTP front: protocols, session identity and the worker pool."""
