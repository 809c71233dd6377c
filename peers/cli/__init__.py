"""The `swarmpulse` command."""
