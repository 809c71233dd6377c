"""The owner of a run: it aggregates reports, stores them, and decides."""
