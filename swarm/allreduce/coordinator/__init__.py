"""The coordinator's side of an all-reduce run: it downloads, keeps and serves copies of the model."""
