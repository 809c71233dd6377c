"""What ends a training loop in good order, with or without a swarm: time, signals and divergence, on all ranks."""
