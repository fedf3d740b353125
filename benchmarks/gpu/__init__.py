"""One command that checks freetf on a GPU. docs/gpu.md describes it."""
