"""The `mmrl` command. `main.py` declares the subcommands, and the other files do their work."""
