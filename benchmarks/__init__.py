"""Speed and memory, side by side with the peers. docs/results.md lists the commands."""
