"""`ep doctor`: what is built and seen here, and whether it works."""
