"""The same as `freetf study`."""

from freetf.cli.main import main

if __name__ == "__main__":
    main("study")
