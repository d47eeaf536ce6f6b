"""The gradient pass and what measures it."""
