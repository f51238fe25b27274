"""One module for each command, exporting `run_command`. Slow imports are inside the function, so `--help` is fast."""
