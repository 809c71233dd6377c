"""How a swarm works: identities, signed records, and the ways in which they are published, read and obeyed."""
