"""What an optimizer keeps between steps. `State` owns all of it."""
