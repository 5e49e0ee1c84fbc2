"""From one sequence of symbols to another."""
