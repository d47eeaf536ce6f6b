"""Turns completions into rewards, and summarises rewards as metrics."""
