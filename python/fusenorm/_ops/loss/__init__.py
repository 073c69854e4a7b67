"""Cross-entropy and log-probabilities."""
