"""Scores and predictions from a predictor."""
