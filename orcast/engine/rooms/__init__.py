"""Room schedules and end-time forecasts, computed from case updates."""
