"""The TFRecord file format: framing, checksums, Examples and offsets."""
