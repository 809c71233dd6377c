"""The built-in trainer behind `swarmpulse peer`."""
