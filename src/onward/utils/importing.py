"""Acting on a module as soon as a script has imported it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_actions: dict[str, list[Callable[[ModuleType], None]]] = {}


class _AfterImport:
    """Finds no module by itself. It has the actions run once the usual loader has run their module."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _actions:
            return None
        others = (one for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec = next(filter(None, (one.find_spec(name, path, target) for one in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                for action in _actions.get(module.__name__, ()):
                    action(module)

            vars(spec.loader)["exec_module"] = execute_and_act
        return spec


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Calls `action` now if the module has been imported, and each time that it is from now on."""
    if not any(isinstance(one, _AfterImport) for one in sys.meta_path):
        sys.meta_path.insert(0, _AfterImport())
    if action not in _actions.setdefault(name, []):
        _actions[name].append(action)
    if name in sys.modules:
        action(sys.modules[name])
