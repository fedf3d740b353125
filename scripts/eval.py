"""The same as `freetf eval`."""

from freetf.cli.main import main

if __name__ == "__main__":
    main("eval")
