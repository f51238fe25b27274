"""The preoperative model, which predicts total and per-phase durations from a booking."""
