"""The review of one day: each room's published forecasts, compared with the outcomes."""
