"""The config's typed sections, and the code that loads and checks a config."""
