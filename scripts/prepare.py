"""The same as `freetf prepare`."""

from freetf.cli.main import main

if __name__ == "__main__":
    main("prepare")
