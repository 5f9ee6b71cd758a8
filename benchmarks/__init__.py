"""Times every op beside the installed peers: ``python -m benchmarks --help``."""
