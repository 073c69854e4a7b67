"""What a patched module holds and runs, and what its sites check on each call."""
