"""The same as `freetf train`."""

from freetf.cli.main import main

if __name__ == "__main__":
    main("train")
