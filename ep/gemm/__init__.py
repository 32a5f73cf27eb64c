"""The experts' matrix products."""
