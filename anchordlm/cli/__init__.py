"""The command line."""

from anchordlm.cli.commands import app, main

__all__ = ["app", "main"]
