"""Advantages and losses, and in `methods/` the optional methods that change a step."""
