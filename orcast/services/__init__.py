"""Long-running processes. Each connects the message streams to one component, such as the board or the notifier."""
