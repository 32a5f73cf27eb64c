"""What the environment and `tuning()` ask for."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from ep._base.errors import InputError
from ep.gemm.planning.registry import require_engine_name

_SWITCH = {"": False, "0": False, "false": False, "off": False, "1": True, "true": True, "on": True}


class Settings:
    """Plain attributes, since every GEMM reads them."""

    def __init__(self) -> None:
        self.is_read = False
        self.engine: str | None = None
        self.file: Path | None = None
        self.tuning = False
        self._tuning_by_default = False
        self._overrides: dict[object, bool] = {}
        self._lock = threading.Lock()

    def read(self) -> None:
        tune = os.environ.get("EP_GEMM_TUNE", "")
        if (on := _SWITCH.get(tune.strip().lower())) is None:
            raise InputError(f"EP_GEMM_TUNE is {tune!r}; it must be 0 or 1")
        engine = os.environ.get("EP_GEMM_ENGINE", "").strip()
        self.engine = require_engine_name(engine, "EP_GEMM_ENGINE") if engine else None
        file = os.environ.get("EP_GEMM_PLANS")
        self.file = Path(os.path.expanduser(file)).absolute() if file else None
        with self._lock:
            self._tuning_by_default = on
            self._update()

    @contextlib.contextmanager
    def override(self, tuning: bool) -> Iterator[None]:
        """The newest one holds. Threads may end theirs in any order."""
        token = object()
        with self._lock:
            self._overrides[token] = tuning
            self._update()
        try:
            yield
        finally:
            with self._lock:
                del self._overrides[token]
                self._update()

    def _update(self) -> None:
        self.tuning = next(reversed(self._overrides.values()), self._tuning_by_default)


settings = Settings()
