"""What roles do with a node: connecting, finding a run, publishing, subscribing and reading."""
