"""From peers' reports to a run's figures: the ledger, progress, the ETA and alerts. `now` is always an argument."""
