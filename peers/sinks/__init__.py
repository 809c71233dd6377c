"""Sinks send a run's metrics to other tools. Each has `log` and `close`, and is imported only when it is used."""
