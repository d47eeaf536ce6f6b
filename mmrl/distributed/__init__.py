"""Starts the processes of a run, and carries the messages between them."""
