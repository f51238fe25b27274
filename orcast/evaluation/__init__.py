"""Model evaluation: scoring rules, baselines, backtests and the report."""
