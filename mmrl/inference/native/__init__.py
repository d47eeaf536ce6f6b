"""The sampler that runs on the trainer's own weights, which a config calls `builtin`."""
