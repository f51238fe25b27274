"""Prediction of procedure codes from booking text, for any code system."""
