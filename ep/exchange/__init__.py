"""Dispatch and combine."""
