"""The review of a period: operating-room performance metrics, computed from the records without a model."""
