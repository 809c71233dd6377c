"""What a coordinator keeps on disk about its run."""
