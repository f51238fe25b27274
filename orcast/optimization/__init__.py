"""Recommendations from the room forecasts: case moves, add-on placement, staffing levels and relief."""
