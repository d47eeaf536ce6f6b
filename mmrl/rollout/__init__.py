"""Turns rows into prompts, and collects each step's scored groups."""
