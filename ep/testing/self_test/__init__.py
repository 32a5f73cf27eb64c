"""`ep doctor --self-test`: the cases, and the ranks that run them."""
