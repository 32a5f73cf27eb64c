"""What the tests share, beyond `ep.testing`."""

from ep.testing import ranks

ranks.PRELOADED += ["torch._dynamo", "ep.cli.main", "pytest", "hypothesis"]
