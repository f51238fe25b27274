"""Tables that are dropped on the board: their preview, and the mapping that corrects how they are read."""
