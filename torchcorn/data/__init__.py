"""The Dataset, sample order and augmentation."""
