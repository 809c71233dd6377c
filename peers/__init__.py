"""The roles that a person runs."""
