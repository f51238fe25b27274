"""The subcommands of `orcast import`, one module for each source format."""
