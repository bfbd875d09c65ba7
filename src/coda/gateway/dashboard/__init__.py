"""The page at `/dashboard`, drawn from the history and from the workers' present state."""
