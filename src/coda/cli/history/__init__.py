"""The commands that read the history of requests: `coda why` and `coda usage`."""
