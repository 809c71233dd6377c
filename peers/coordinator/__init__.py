"""The owner of a run: it aggregates reports, keeps the books, and decides."""
