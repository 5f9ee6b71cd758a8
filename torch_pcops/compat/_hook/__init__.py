"""The import hook, and the command that runs a script under it."""
