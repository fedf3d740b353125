"""The same as `freetf compare`."""

from freetf.cli.main import main

if __name__ == "__main__":
    main("compare")
