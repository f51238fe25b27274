"""Alert state, and the rules that raise and clear alerts."""
