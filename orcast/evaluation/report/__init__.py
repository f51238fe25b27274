"""The evaluation report, which scores a model and its baselines on past cases."""
