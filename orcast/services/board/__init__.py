"""The `orcast board` process, and the data sources that it shares with the demo."""
