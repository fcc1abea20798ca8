"""Typed, frozen settings; the layer list and its shapes. No torch."""
