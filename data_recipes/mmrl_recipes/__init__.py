"""The built-in recipes, one to a file. The engine finds them through entry points."""
