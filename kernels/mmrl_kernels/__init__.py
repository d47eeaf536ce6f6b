"""Shared-prompt attention and the fused output head, each beside its plain reference."""
