"""Arithmetic and rules. There is no I/O and no thread here, and `now` is always an argument."""
