"""What an organiser can order, and how an order gets from them to the run's database."""
