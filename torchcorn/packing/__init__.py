"""Photo folders and public formats to records: sources, splitting, writing."""
