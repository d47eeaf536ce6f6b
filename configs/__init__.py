"""The configs that run by name."""
