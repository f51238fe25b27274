"""The board: the HTTP API, and the web pages for the control room."""
