"""Several processes: starting them, keeping them in step, and sharding the model."""
