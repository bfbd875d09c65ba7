"""The stages' own code. Each runs as `python -m gpu_check.stages NAME FOLDER FUNCTION ARGS`."""
