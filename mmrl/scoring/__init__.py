"""From samples to prompts, and from completions to rewards."""
