"""Names for this process's exchanges, since an op's arguments cannot be objects."""

import itertools
import weakref

from ep._base.errors import InputError
from ep.exchange.link import Link

_links: weakref.WeakValueDictionary[str, Link] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register_link(link: Link) -> str:
    """The name holds all that decides an op's shapes, because compile caches are keyed by it."""
    name = f"{next(_numbers)}:{link.settings.fingerprint()}:{link.local_experts}"
    _links[name] = link
    return name


def find_link(name: str) -> Link:
    link = _links.get(name)
    if link is None:
        raise InputError("the exchange is closed")
    return link
