"""Looking at a run without taking part in it."""
