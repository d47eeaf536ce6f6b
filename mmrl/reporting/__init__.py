"""Metrics, run folders and the terminal."""
