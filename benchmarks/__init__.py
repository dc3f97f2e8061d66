"""The cases that bench.py times, and `make gpu-check`."""
