"""The same as `freetf generate`."""

from freetf.cli.main import main

if __name__ == "__main__":
    main("generate")
