"""Callbacks for transformers and Lightning: they count batches, and save or stop when a `LoopController` says so."""
