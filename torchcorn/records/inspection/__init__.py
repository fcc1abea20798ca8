"""What a set of records holds, and what is wrong with it."""
