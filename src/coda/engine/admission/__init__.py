"""Presents the scheduler's queue to the admission policies, and carries out their decisions."""
