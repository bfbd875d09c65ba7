"""The live page at `/dashboard`, and what it is drawn from."""
