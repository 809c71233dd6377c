"""What any process needs: background work, clocks, files, its state folder, logs, errors and options."""
