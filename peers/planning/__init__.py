"""Before a run: `swarmpulse init` writes its config, and `swarmpulse plan` says what it will take."""
