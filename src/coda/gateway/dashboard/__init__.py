"""The live page at `/dashboard`, and the records from which it is drawn."""
