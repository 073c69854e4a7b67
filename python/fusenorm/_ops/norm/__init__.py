"""The norms, with their residual adds and modulation."""
