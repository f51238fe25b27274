"""Block time: how it was used, how to reallocate it, and which upcoming blocks will go unused."""
