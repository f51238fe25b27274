"""Utilities with no dependency on the rest of orcast: errors, time, files, locks, numbers and limits."""
