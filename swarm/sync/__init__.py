"""How the peers of a run keep one set of weights."""
