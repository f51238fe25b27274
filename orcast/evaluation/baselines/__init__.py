"""The baseline forecasters that a model is compared with."""
