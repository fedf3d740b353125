"""The same as `freetf runs`."""

from freetf.cli.main import main

if __name__ == "__main__":
    main("runs")
