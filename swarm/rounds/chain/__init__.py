"""The run's signed steps and its weights on disk: writing, following, rolling back and salvaging them."""
