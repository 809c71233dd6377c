"""How updates and steps are compressed."""
