"""Models of everything that crosses a wire or lands on disk."""
