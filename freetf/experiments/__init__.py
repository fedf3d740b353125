"""Sets of runs that answer a question, and reports about them."""
