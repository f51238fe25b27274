"""Probability distributions of durations in minutes."""
