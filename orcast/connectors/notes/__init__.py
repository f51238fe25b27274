"""Extraction of structured fields from booking notes, with a language model that the site hosts."""
