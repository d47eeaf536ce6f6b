"""The built-in tasks, one to a file. The engine finds them through entry points."""
