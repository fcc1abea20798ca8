"""Generated photos, to try the whole job with no download."""
