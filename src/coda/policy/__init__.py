"""Decisions as pure code: plain values in, a choice out. No I/O, clock, torch or vLLM."""
