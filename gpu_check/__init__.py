"""One command that proves Coda on a GPU: see docs/gpu-check.md. It is no part of the package."""
