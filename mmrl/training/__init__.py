"""Keeps an import path that released programs use. The code is in `mmrl.run`."""
