"""`coda plan`: how many developers some GPUs serve, how fast, and at what cost."""
