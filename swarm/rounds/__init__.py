"""Peers send sparse gradients to a coordinator, which steps the model and publishes sparse changes to it."""
