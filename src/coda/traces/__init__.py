"""Sessions and rounds: readers, statistics and the generator."""
