"""The mmrl command."""
