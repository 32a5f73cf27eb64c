"""The `ep` command."""
