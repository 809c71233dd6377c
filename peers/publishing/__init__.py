"""What is left of a run for others: its model, with a card that says how it was made and by whom."""
