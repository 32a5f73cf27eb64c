"""Scaling over ranks and nodes: what is measured, and what is projected."""
