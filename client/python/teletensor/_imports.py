"""Runs a function once a module has been imported, or around that, without importing it."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Loader:
    """It stands in for the real loader only until the module runs."""

    def __init__(self, loader: Any, finder: "_Finder") -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with self._finder.around():
            self._loader.exec_module(module)
        self._finder.action(module)


class _Finder:
    def __init__(
        self,
        name: str,
        action: Callable[[Any], None] = lambda module: None,
        around: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self.name, self.action, self.around, self.is_searching = name, action, around, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self)
        return spec  # type: ignore[no-any-return]


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    if module := sys.modules.get(name):
        action(module)
    else:
        sys.meta_path.insert(0, _Finder(name, action))


def while_importing(
    name: str, around: Callable[[], contextlib.AbstractContextManager[None]]
) -> None:
    sys.meta_path.insert(0, _Finder(name, around=around))
