"""The command line: config in, objects out, and error messages."""
