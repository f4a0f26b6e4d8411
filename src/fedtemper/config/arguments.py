"""Separates a call's keyword arguments into serializable settings and Python objects."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedtemper.config.resolve import get_code_name, import_object, merge_settings
from fedtemper.config.types import OBJECT, split_comma_list
from fedtemper.errors import UsageError, to_cli_flag


@dataclass(frozen=True)
class UserCode:
    """The custom model, method and functions that the caller passed."""

    model: Any = None  # a module, a factory or a name
    method: Any = None  # a subclass of Method, or a name
    functions: Mapping[str, Any] = field(default_factory=dict)  # rules, poisons and attacks, by their names

    def with_named_code(self, overrides: Mapping[str, Any]) -> "UserCode":
        """Return a copy that takes names from `overrides` for the code that was not passed as an object."""
        return UserCode(
            overrides.get("model") if self.model is None else self.model,
            self.method or overrides.get("method"),
            {**find_custom_functions(overrides), **self.functions},
        )

    def load_function(self, name: str, setting: str) -> Any:
        """Return the function `name`.

        A run directory is untrusted, so the caller must have passed that name.
        """
        if name not in self.functions:
            raise UsageError(
                f"This run uses the code {name!r}. If you trust it, name it: {to_cli_flag(setting)} {name}, "
                f"or {setting}= in Python."
            )
        result = self.functions[name]
        if not callable(function := import_object(result) if isinstance(result, str) else result):
            raise UsageError(f"{to_cli_flag(setting)} {name} should name a function.")
        return function


def find_custom_functions(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the custom aggregation rule, poison and attacks in `settings`, by their names."""
    overrides = [settings.get("combine"), settings.get("poison"), *_list_attacks(settings.get("attacks"))]
    return {
        get_code_name(item): item for item in overrides if item is not None and ":" in get_code_name(item)
    }


def separate_objects(
    settings: Mapping[str, Any], config: str | os.PathLike[str] | None = None
) -> tuple[dict[str, Any], Any, UserCode]:
    """Return the settings as plain values, the data if it is an object, and the code that is."""
    objects = {
        name: value
        for name in ("data", "model", "method")
        if (value := settings.get(name)) is not None and not isinstance(value, str | os.PathLike)
    }
    names: dict[str, Any] = dict.fromkeys(objects, OBJECT)
    if isinstance(method := objects.get("method"), type):
        names["method"] = get_code_name(method)
    names |= {
        name: get_code_name(settings[name]) for name in ("combine", "poison") if callable(settings.get(name))
    }
    if any(map(callable, attacks := _list_attacks(settings.get("attacks")))):
        names["attacks"] = list(map(get_code_name, attacks))
        if len(set(names["attacks"])) < len(set(map(id, attacks))):
            raise UsageError("Two of these attacks have one name. Define each as a function with its own.")
    overrides = merge_settings({**settings, **names}, config)
    code = UserCode(
        objects.get("model"), method, find_custom_functions(overrides) | find_custom_functions(settings)
    )
    return overrides, objects.get("data"), code


def _list_attacks(attacks: Any) -> list[Any]:
    listed = split_comma_list(attacks)
    return list(listed) if isinstance(listed, list | tuple) else [listed] if callable(listed) else []
