"""The `ep` command: flags in, and tables out."""
