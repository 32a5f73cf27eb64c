"""Adapters for programs that were written for other interfaces."""
