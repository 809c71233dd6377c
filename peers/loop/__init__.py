"""Stops a training loop cleanly on all ranks, with or without a swarm, for time limits, signals and divergence."""
