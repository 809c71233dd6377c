"""Which updates go into a step: screening, clipping, spot checks, and each peer's record."""
