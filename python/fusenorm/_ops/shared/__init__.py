"""What several operations use: rounding, and results in a narrow format."""
