"""Profiles: cost curves, attention models, and their file format."""
