"""Replaying agents against a server, and the figures that result."""
