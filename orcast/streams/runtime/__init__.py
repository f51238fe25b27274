"""The commit protocol and lag tracking. They reach a backend only through protocols."""
