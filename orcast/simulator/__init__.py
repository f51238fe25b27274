"""A synthetic hospital, and replay of historical records through the engines."""
