"""The run's data in shards, and which peer trains on which samples."""
