"""What the gateway reads from a request and its answer, in each of the three APIs."""
