"""The same as `freetf cache`."""

from freetf.cli.main import main

if __name__ == "__main__":
    main("cache")
