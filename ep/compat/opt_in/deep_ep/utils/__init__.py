"""Where clients of DeepEP V1 look for its events."""

from ep.compat.deepep.events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
