"""A peer's side of an all-reduce run, built on hivemind.Optimizer."""

import swarmpulse.swarm.dht  # noqa: F401  (it must be the first to import hivemind)
