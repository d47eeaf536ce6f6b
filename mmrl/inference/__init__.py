"""Samplers, which take token ids and return token ids."""
