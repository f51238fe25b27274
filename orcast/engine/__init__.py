"""State machines for cases, rooms and alerts. They do no I/O, and the caller advances their clocks."""
