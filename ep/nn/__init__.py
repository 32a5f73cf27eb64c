"""Layers built on an exchange."""
