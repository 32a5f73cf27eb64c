"""Where the experts lie."""
