"""Where DeepEP V2 keeps its events."""

from ep.compat.deepep.events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
