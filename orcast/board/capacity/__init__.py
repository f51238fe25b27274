"""The Capacity page's data: blocks, the lists that have space for a new case, and the recovery room."""
