"""The `orcast` command."""
