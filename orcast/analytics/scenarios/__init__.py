"""What-if scenarios: a past period simulated with changes, beside the same simulation without them."""
