"""The built-in tasks, one to a file. The engine finds them through entry points.

Each file imports only public names, so that a copy of it works as a plugin.
"""
