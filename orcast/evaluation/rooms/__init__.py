"""Evaluation of room end-time forecasts and overrun alerts."""
