"""Serialization, integrity checks and reloading of saved models."""
