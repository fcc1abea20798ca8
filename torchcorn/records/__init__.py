"""TFRecord framing, Example fields, offsets and image layout. No torch."""
