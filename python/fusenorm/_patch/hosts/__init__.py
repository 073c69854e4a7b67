"""One file for each library that we enter. None of them need be installed."""
