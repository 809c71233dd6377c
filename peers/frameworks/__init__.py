"""Callbacks for transformers and Lightning. They count batches, save, and stop the framework for a controller."""
