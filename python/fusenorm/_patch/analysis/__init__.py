"""Reads a function, follows its values, and rewrites it. Nothing here runs a model's code."""
