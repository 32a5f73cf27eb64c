"""Memory that peers can map."""
