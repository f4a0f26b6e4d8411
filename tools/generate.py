"""Writes the files that follow from the code: python tools/generate.py

They are docs/reference.md, and the keywords that editors complete. A test fails while either is out of date.
"""

import inspect
import re
import types
from pathlib import Path
from typing import Annotated, Literal, Union, get_args, get_origin

import fedtemper
from fedtemper import api
from fedtemper.attacks.ascent import ascend
from fedtemper.cli.parser import format_default, get_choices
from fedtemper.config import settings
from fedtemper.deploy import api as deployment
from fedtemper.errors import to_cli_flag
from fedtemper.federation.algorithms import ClientAlgorithm
from fedtemper.methods import Method

ROOT = Path(__file__).parents[1]
# What these take besides the type that they end up as.
INPUT_TYPES = {
    "data": "Any",
    "model": "Any",
    "method": "str | type",
    "image_size": "int | str | tuple[int, int]",
    "window": "str | tuple[float, float]",
    "attacks": "str | Sequence[Any]",
    "combine": "Any",
    "poison": "Any",
    **dict.fromkeys(("subgroups", "class_order"), "str | Sequence[str]"),
    "device": "Any",
    **dict.fromkeys(("out", "init", "data_dir", "weights"), "str | PathLike[str]"),
    **{f"{role}_column": "str | int" for role in ("file", "label", "site", "patient", "split")},
}


def format_type(annotation) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType):
        return format_type(next(item for item in arguments if item is not type(None)))
    if origin is Annotated:
        return format_type(arguments[0])
    if origin is Literal:
        return "Literal[" + ", ".join(f'"{choice}"' for choice in arguments) + "]"
    return "float | str" if annotation is float else annotation.__name__  # such as "8/255"


def generate_keywords() -> str:
    def format_typed_dict(name, base, fields):
        lines = [f"class {name}({base}, total=False):"]
        lines += [
            f"    {key}: {INPUT_TYPES.get(key) or format_type(field.annotation)}"
            for key, field in fields.items()
        ]
        return "\n".join(lines) + "\n"

    data = settings.DataSettings.model_fields
    reading = {name: field for name, field in data.items() if name != "data"}
    parts = [
        '"""The settings as keyword arguments, for editors. Written by tools/generate.py."""\n\n'
        "from collections.abc import Sequence\nfrom os import PathLike\n"
        "from typing import Any, Literal, TypedDict\n",
        format_typed_dict("InspectKeywords", "TypedDict", reading),
    ]
    for name, schema in (
        ("EvaluateKeywords", settings.EvaluationSettings),
        ("TrainKeywords", settings.Settings),
    ):
        local = {key: field for key, field in schema.model_fields.items() if key not in reading}
        parts.append(format_typed_dict(name, "InspectKeywords", local))
    return "\n\n".join(parts)


def format_settings_table(schema, heading) -> str:
    rows = [f"### {heading}", "", "| Flag | Default | |", "|---|---|---|"]
    for name, field in schema.model_fields.items():
        choices = get_choices(name, field)
        one_of = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
        text = re.sub(r"([|<*_])", r"\\\1", field.description) + one_of
        default = "required" if field.is_required() else format_default(name, field.default)
        rows.append(f"| `{to_cli_flag(name)}` | {default} | {text} |")
    return "\n".join(rows)


def format_entry(name, thing) -> str:
    """The signature, without its types, and the docstring with its sections as lists."""
    heading = name
    if inspect.isfunction(thing):
        signature = inspect.signature(thing)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
        heading += str(inspect.Signature(bare))
    text = re.sub(r"\n {8}", " ", inspect.getdoc(thing))
    text = re.sub(r"(?m)^ {4}(\*{0,2}\w+): ", r"- `\1`: ", text)
    text = re.sub(r"(Args|Attributes):\n", "", text).replace("Returns:\n    ", "Returns: ")
    return f"### `{heading}`\n\n{text}"


def generate_reference() -> str:
    parts = [
        "# Reference",
        "Written from the code by `tools/generate.py`.",
        "## Settings",
        "A flag such as `--local-steps` is `local_steps` in a TOML file and in Python. "
        "Defaults are those of the\n"
        "`temper` recipe; an empty one is chosen from the data.",
        *(format_settings_table(section, section.__doc__) for section in settings.SECTIONS),
        format_settings_table(settings.AttackSettings, "`evaluate`, beside the data's settings"),
        format_settings_table(settings.CertifySettings, "`certify`"),
        format_settings_table(settings.ForecastSettings, "`privacy`"),
        format_settings_table(settings.ServeSettings, "`coordinator serve`, beside those of `train`"),
        format_settings_table(settings.SiteRuntimeSettings, "`site join`, beside the data's settings"),
        format_settings_table(settings.DisclosureSettings, "`site join`: what may leave the site"),
        "## Python",
        *(
            format_entry(f"fedtemper.{name}", getattr(api, name))
            for name in fedtemper.__all__
            if name.islower()
        ),
        "## Deployment from Python",
        "In `fedtemper.deploy.api`.",
        *(
            format_entry(name, getattr(deployment, name))
            for name in ("init", "invite", "revoke", "serve", "status", "evaluate", "join")
        ),
        "## Extending",
    ]
    for category, methods in (
        (Method, ("attack", "loss", "draw_noise")),
        (ClientAlgorithm, ("planned_images", "train", "finish", "initial_broadcast")),
    ):
        parts.append(format_entry(category.__name__, category))
        parts += [format_entry(f"{category.__name__}.{name}", getattr(category, name)) for name in methods]
    return "\n\n".join([*parts, format_entry("ascend", ascend)]) + "\n"


FILES = {
    ROOT / "src/fedtemper/config/keywords.py": generate_keywords,
    ROOT / "docs/reference.md": generate_reference,
}

if __name__ == "__main__":
    for path, content in FILES.items():
        path.write_text(content(), encoding="utf-8")
