"""Flags, generated from the settings schema. Values stay text: the schema alone reads and checks them."""

import argparse
import re
from collections.abc import Collection, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from fedtemper.config.recipes import ALGORITHMS, RECIPES
from fedtemper.config.settings import (
    FORMAT_SETTINGS,
    SECTIONS,
    SIMULATION_ONLY,
    AttackSettings,
    CertifySettings,
    DataSettings,
    DisclosureSettings,
    ForecastSettings,
    ServeSettings,
    SiteRuntimeSettings,
)
from fedtemper.config.types import Schema
from fedtemper.errors import UsageError, suggest_closest_name, to_cli_flag

_LISTED: dict[str, Collection[str]] = {"recipe": RECIPES, "aggregator": ALGORITHMS}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)
        # So that --window -1000,400 and --patient-pattern '-(\d+)-' have values.
        self._negative_number_matcher = re.compile(r"-\.?[\d(\\\[]")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See: {self.prog} --help")

    def add_settings(self, *sections: type[Schema], without: Collection[str] = ()) -> None:
        """Add a flag for each field of the schemas `sections`, except those named in `without`."""
        for section in sections:
            group = self.add_argument_group(section.__doc__)
            for name, field in section.model_fields.items():
                annotations = [field.annotation, *get_args(field.annotation)]
                if name in without:
                    continue
                text = str(field.description).replace("%", "%%")  # argparse formats it
                if bool in annotations:
                    group.add_argument(to_cli_flag(name), action=argparse.BooleanOptionalAction, help=text)
                    continue
                metavar = "|".join(get_choices(name, field)) or name.rpartition("_")[2].upper()
                default = "" if field.is_required() else format_default(name, field.default)
                group.add_argument(
                    to_cli_flag(name), metavar=metavar, help=f"{text} [{default}]" if default else text
                )

    def add_json(self) -> None:
        self.add_argument("--json", dest="as_json", action="store_true", help="Print the result as JSON.")


def get_choices(name: str, field: FieldInfo) -> Collection[str]:
    annotations = [field.annotation, *get_args(field.annotation)]
    return _LISTED.get(name) or next(
        (get_args(setting) for setting in annotations if get_origin(setting) is Literal), ()
    )


def format_default(name: str, value: Any) -> str:
    """Return the default of setting `name` under the default recipe, as text."""
    if value is None:
        return ""
    if name in ("epsilon", "augment"):
        return "the data's usual"
    value = RECIPES["temper"].get(name, value)
    return ",".join(value) if isinstance(value, tuple) else str(value)


def _build_parsers() -> tuple[_Parser, dict[str, _Parser]]:
    """Return the root parser, and the parser of each command by its name."""
    root = _Parser(
        prog="fedtemper",
        description="Train one accurate, adversarially robust image classifier across sites.",
        epilog="Start with: fedtemper train",
    )
    root.add_argument("--version", action="store_true", help="Print the version.")
    subparsers = root.add_subparsers(dest="command", metavar="COMMAND")

    def add_command(name: str, text: str, run: bool = False) -> _Parser:
        parser = subparsers.add_parser(
            name, help=text, description=text, usage=f"fedtemper {name} {_USAGE[name]}"
        )
        if run:
            parser.add_argument("run", metavar="RUN", help="A run directory.")
            parser.add_argument(
                "--model", metavar="MODULE:NAME", help="The run's model, if it is your own code."
            )
        return parser

    train = add_command("train", "Train and evaluate a model. [Defaults] are the temper recipe's.")
    resume = add_command("resume", "Resume a run from its last finished round.", run=True)
    resume.add_argument("--data", metavar="PATH", help="Where the run's data is now, if it has moved.")
    resume.add_argument("--method", metavar="MODULE:NAME", help="The run's method, if it is your own code.")
    for setting in ("combine", "poison", "attacks"):
        resume.add_argument(
            to_cli_flag(setting),
            metavar="MODULE:NAME",
            help=f"The run's {setting}, if that is your own code.",
        )
    evaluate = add_command(
        "evaluate", "Attack a run's model, on its own test set or on other data.", run=True
    )
    certify = add_command(
        "certify", "Certify L2 radii on a run's test set, by randomised smoothing.", run=True
    )
    certify.add_settings(CertifySettings)
    certify.add_argument(
        "--data", metavar="PATH", help="Where the run's data is, if it has moved or is a site's."
    )
    privacy = add_command("privacy", "Show the noise and the likely cost of a DP epsilon, without training.")
    privacy.add_settings(ForecastSettings)
    privacy.add_json()
    compare = add_command("compare", "Train a grid of recipes, seeds and settings on the same partitions.")
    report = add_command("report", "Write one self-contained HTML page on one or more runs.")
    inspect = add_command("inspect", "Show what is understood of a data set.")
    predict = add_command("predict", "Classify image files or directories; prints CSV.", run=True)
    export = add_command("export", "Write a run's model as ONNX, with a model card.", run=True)

    compare.add_argument("--recipes", metavar="A,B", help="Recipes to compare.")
    compare.add_argument("--seeds", metavar="0,1,2", help="Seeds to repeat each with.")
    compare.add_argument(
        "--vary", action="append", metavar="NAME=A,B", help="Values of a setting; repeatable."
    )
    compare.add_argument(
        "--references", metavar="alone,pooled", help="Add each site alone, or all data pooled."
    )
    serve = _add_deployment(subparsers)
    for parser in (train, compare, serve):
        parser.add_argument("--config", metavar="FILE", help="A TOML file of settings; flags win over it.")
        parser.add_settings(SECTIONS[-1], *SECTIONS[:-1], without=SIMULATION_ONLY if parser is serve else ())
    evaluate.add_settings(AttackSettings, DataSettings, without=["folds", "fold"])
    report.add_argument(
        "runs", nargs="+", metavar="RUN", help="Run directories; a single one may be unfinished."
    )
    inspect.add_argument("data", metavar="DATA", help=DataSettings.model_fields["data"].description)
    inspect.add_argument(
        "--list",
        action="store_true",
        help="Print a CSV of each image's file, label, site, patient and split.",
    )
    inspect.add_settings(DataSettings, without=["data"])
    predict.add_argument(
        "files", nargs="+", metavar="FILES", help="Image files, directories of them, or tables of them."
    )
    predict.add_argument("--data-dir", metavar="DIR", help="Where a table's files are, if not beside it.")
    predict.add_argument("--file-column", metavar="COLUMN", help="A table's column of files.")
    predict.add_argument(
        "--window", metavar="LOW,HIGH", help="For high-bit-depth images, if not the model's."
    )
    predict.add_argument("--device", metavar="DEVICE", help="auto, cpu, cuda or cuda:N. [auto]")
    for parser in (predict, export):
        parser.add_argument(
            "--operating-point", metavar="POINT", help="Another than the run's, as for `train`."
        )
        parser.add_argument("--positive-class", metavar="NAME", help="The class that it is about.")
    export.add_argument("--format", metavar="onnx", help="The format to write.")
    for parser in (report, export):
        parser.add_argument("--out", metavar="FILE", help="Where to write (default: in the run directory).")
    for parser in (train, evaluate, certify, inspect, predict):
        parser.add_json()
    return root, subparsers.choices


def _add_deployment(subparsers: Any) -> _Parser:
    """Add the `coordinator` and `site` commands, and return the parser of `coordinator serve`."""
    groups = {
        name: subparsers.add_parser(name, help=text).add_subparsers(metavar="ACTION", required=True)
        for name, text in (("coordinator", "Train across real sites."), ("site", "Take part as a site."))
    }

    def add_action(group: str, name: str, text: str) -> _Parser:
        parser = groups[group].add_parser(name, help=text, description=text)
        parser.set_defaults(command=f"{group} {name}", parser=parser)
        if group == "coordinator":
            parser.add_argument("directory", metavar="DIR", help="The coordinator's directory.")
        return parser

    init = add_action("coordinator", "init", "Make the coordinator's directory and certificates.")
    init.add_argument("--address", required=True, metavar="HOST:PORT", help="Where the sites will reach it.")
    invite = add_action("coordinator", "invite", "Write a site's invitation.")
    invite.add_argument("--out", metavar="FILE", help="Where to write it (default: NAME.invite).")
    for parser in (invite, add_action("coordinator", "revoke", "Shut a site out.")):
        parser.add_argument("name", metavar="NAME", help="The site's name.")
    serve = add_action("coordinator", "serve", "Train across the invited sites, or resume a run.")
    serve.add_settings(ServeSettings)
    add_action(
        "coordinator", "status", "Show the sites, the round, whom it awaits and the time left."
    ).add_json()
    evaluate = add_action("coordinator", "evaluate", "Test a finished model at the invited sites.")
    evaluate.add_argument("run", metavar="RUN", help="The model's run directory.")
    for setting in ("model", "method"):
        evaluate.add_argument(
            to_cli_flag(setting), metavar="MODULE:NAME", help=f"The run's {setting}, if it is your own code."
        )
    evaluate.add_settings(AttackSettings, ServeSettings, without=["split", "device", "distinct_classes"])
    evaluate.add_json()
    join = add_action("site", "join", "Train on this site's images until the run ends.")
    join.add_argument("invitation", metavar="NAME.invite", help="This site's invitation.")
    join.add_argument("--check", action="store_true", help="Only look for what would stop the run.")
    join.add_settings(
        SiteRuntimeSettings, DisclosureSettings, DataSettings, without={*FORMAT_SETTINGS, "folds", "fold"}
    )
    return serve


_FUNCTION_NAMES = {
    "privacy": "forecast_privacy",
    "coordinator init": "init_coordinator",
    "coordinator invite": "invite_site",
    "coordinator revoke": "revoke_site",
    "coordinator status": "show_status",
    "coordinator serve": "serve",
    "coordinator evaluate": "evaluate_at_sites",
    "site join": "join",
}
_USAGE = {
    "train": "[flags]",
    "resume": "RUN [flags]",
    "evaluate": "RUN [flags]",
    "certify": "RUN [flags]",
    "privacy": "--images N --dp-epsilon E [flags]",
    "compare": "[flags]",
    "report": "RUN... [--out FILE]",
    "inspect": "DATA [flags]",
    "predict": "RUN FILES... [flags]",
    "export": "RUN [flags]",
}


def parse_arguments(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Return the name of the function in `commands` that `arguments` select, and its keyword arguments."""
    root, commands = _build_parsers()
    if arguments and not arguments[0].startswith("-") and arguments[0] not in commands:
        raise UsageError(
            f"There is no command {arguments[0]}. {suggest_closest_name(arguments[0], commands)}"
        )
    namespace, unknown = root.parse_known_args(arguments or ["--help"])
    options = vars(namespace)
    if options.pop("version", False):
        return "print_version", {}
    command = options.pop("command")
    parser = options.pop("parser", commands.get(command, root))
    if unknown and unknown[0].startswith("-"):
        name = unknown[0].partition("=")[0]
        raise UsageError(
            f"There is no flag {name}. {suggest_closest_name(name, parser._option_string_actions)}"
        )
    if unknown:
        parser.error(f"{unknown[0]} needs a flag before it")
    return _FUNCTION_NAMES.get(command, command), options
