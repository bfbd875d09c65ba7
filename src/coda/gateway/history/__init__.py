"""The history of requests, in SQLite. It holds counts and times, and no prompt or answer."""
