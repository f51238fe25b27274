"""Converters from external data formats to orcast records."""
