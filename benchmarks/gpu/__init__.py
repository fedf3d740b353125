"""One command that checks freetf on a GPU. docs/scaling.md describes it."""
