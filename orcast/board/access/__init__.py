"""Who is asking, what they may do, and the log of both."""
