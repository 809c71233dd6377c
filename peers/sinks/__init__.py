"""Other tools that get a run's figures. A sink is `log` and `close`, and is imported only when it is used."""
