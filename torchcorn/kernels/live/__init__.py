"""Fuse a module's calls while its own Python runs. Nothing is traced, so its control flow and side effects stay."""
