"""The GRPO loop."""
