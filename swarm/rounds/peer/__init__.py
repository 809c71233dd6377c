"""A peer's side of a round: it adds up gradients, uploads them when called, and applies each step."""
