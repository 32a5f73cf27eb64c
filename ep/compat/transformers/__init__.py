"""Importing this registers "ep" as transformers' `experts_implementation` and `ep_implementation`.

The first runs a rank's experts on ep's GEMMs. The second moves the tokens between ranks.
"""

from ep.compat.transformers.exchanges import close, configure
from ep.compat.transformers.registries import register as _register

__all__ = ["close", "configure"]

_register()
