"""What earlier releases stored. It is called only when today's format is not found."""
