"""Decoders and resizing, for `records.photos`."""
