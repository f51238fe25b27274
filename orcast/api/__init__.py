"""The Python API, with one module for each entry point. `import orcast` exports them, and the commands call them."""
