"""Peers average their gradients with each other, through hivemind.Optimizer."""

import swarmpulse.swarm.dht  # noqa: F401  (it must be the first to import hivemind)
