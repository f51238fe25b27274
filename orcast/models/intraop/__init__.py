"""The intraoperative networks: their features, architectures, training and incremental inference."""
