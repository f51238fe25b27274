"""Trained models, their training code and their storage."""
