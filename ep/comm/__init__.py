"""The group of ranks: launchers, nodes, the control channel and failure detection."""
