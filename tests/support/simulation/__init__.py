"""Runs the product, unchanged, on simulated machines under a seeded virtual clock. docs/simulation.md explains it."""
