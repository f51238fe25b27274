"""The recovery room: forecasts of arrivals and occupancy, and the alert before it fills."""
