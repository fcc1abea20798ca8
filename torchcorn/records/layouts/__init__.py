"""How a record's bytes become an image and a label."""
