"""Verifies, times and tunes GEMMs."""
