"""The state of a run: its folder, its checkpoints, its stages and the signals that stop it."""
