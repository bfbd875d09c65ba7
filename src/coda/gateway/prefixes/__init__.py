"""Explains why a round had to compute again what its session's last round had computed."""
