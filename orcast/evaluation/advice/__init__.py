"""Counterfactual evaluation of reassignment advice on past days."""
