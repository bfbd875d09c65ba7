"""What steps and transfers cost: measured in a profile, or estimated for a model and a GPU."""
