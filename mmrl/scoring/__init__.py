"""Turns completions into rewards, and sums rewards up as metrics."""
