"""All-reduce: peers average their gradients with each other, and the coordinator keeps copies of their model."""
