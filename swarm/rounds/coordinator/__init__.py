"""The coordinator's side of a round: it calls for updates, judges them, and closes the step."""
