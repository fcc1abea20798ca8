"""State, one step with no I/O, and a loop that only schedules."""
