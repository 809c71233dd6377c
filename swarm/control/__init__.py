"""The rules by which a run is steered: orders, the stop policy, failover and limits. `now` is always an argument."""
