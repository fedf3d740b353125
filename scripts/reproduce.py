"""The same as `freetf reproduce`."""

from freetf.cli.main import main

if __name__ == "__main__":
    main("reproduce")
