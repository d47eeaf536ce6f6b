"""Turns scored groups into an update: packing, the forward and backward pass, the optimiser and ZeRO."""
