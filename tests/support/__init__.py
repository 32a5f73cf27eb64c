"""What the tests share: rank processes, inputs and references."""
