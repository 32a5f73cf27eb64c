"""`ep bench`."""
