"""Day plans: their inputs on the board, and their HTML and Excel output."""
