"""Reading data files and hub data sets, and turning them into sequences of tokens."""
