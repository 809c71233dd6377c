"""A member of a run: what `swarmpulse.join` returns to a training loop."""
