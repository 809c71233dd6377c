"""Publishing a run's model, with a model card that says how it was trained and by whom."""
