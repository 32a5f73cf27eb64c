"""`ep scale`."""
