"""Import of VitalDB, the open surgical database of Seoul National University Hospital."""
