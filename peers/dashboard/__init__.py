"""A read-only view of a state folder, for people and for machines."""
