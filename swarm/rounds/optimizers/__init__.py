"""How the coordinator turns a step's updates into a change of the weights."""
