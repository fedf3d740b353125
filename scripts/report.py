"""The same as `freetf report`."""

from freetf.cli.main import main

if __name__ == "__main__":
    main("report")
