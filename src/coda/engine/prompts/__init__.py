"""A prompt's way from the socket to the scheduler: its template, its tokens and its hashes."""
