"""Each command calls the API and prints its result."""

import json
import signal
import threading
from importlib import import_module, metadata
from types import ModuleType
from typing import Any

from fedtemper import api
from fedtemper.cli import output
from fedtemper.csv_text import format_csv
from fedtemper.errors import UsageError


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=1))


def print_version() -> None:
    print("fedtemper", metadata.version("fedtemper"))


def train(as_json: bool = False, **settings: Any) -> None:
    run = api.train(**settings)
    if as_json:
        _print_json({"run": str(run.path), **run.result})
    else:
        output.print_run(run)


def resume(run: str, **options: Any) -> None:
    output.print_run(api.resume(run, **options))


def evaluate(run: str, as_json: bool = False, **settings: Any) -> None:
    (_print_json if as_json else output.print_evaluation)(api.evaluate(run, **settings))


def certify(run: str, as_json: bool = False, **settings: Any) -> None:
    (_print_json if as_json else output.print_certificate)(api.certify(run, **settings))


def forecast_privacy(as_json: bool = False, **settings: Any) -> None:
    (_print_json if as_json else output.print_forecast)(api.forecast_privacy(**settings))


def compare(vary: list[str] | None = None, **settings: Any) -> None:
    if wrong := [entry for entry in vary or [] if "=" not in entry]:
        raise UsageError(f"--vary cannot be {wrong[0]}: it should be NAME=A,B, such as beta=0.1,0.3.")
    values = dict(entry.split("=", 1) for entry in vary) if vary else None
    output.print_study(**api.compare(vary=values, **settings))


def report(runs: list[str], out: str | None = None) -> None:
    output.print_text(api.write_report(runs, out=out))


def inspect(data: str, as_json: bool = False, **settings: Any) -> None:
    summary = api.inspect(data, **settings)
    if as_json:
        _print_json(summary)
    elif rows := summary.get("list"):
        print(format_csv([list(rows[0]), *(list(row.values()) for row in rows)]), end="")
    else:
        output.print_data(summary)


def predict(run: str, files: list[str], as_json: bool = False, **options: Any) -> None:
    rows = api.predict(run, files, **options)
    if as_json:
        _print_json(rows)
        return
    header = ["file", "class", *(f"p({name})" for name in rows[0]["probabilities"]), "unfamiliar", "error"]
    cells = [
        [
            row["file"],
            row["class"],
            *(p and float(f"{p:.6g}") for p in row["probabilities"].values()),
            {True: "yes", False: "no"}.get(row["unfamiliar"]),
            row["error"],
        ]
        for row in rows
    ]
    print(format_csv([header, *cells]), end="")


def export(run: str, **options: Any) -> None:
    output.print_text(api.export(run, **options))


def _import_deployment_api() -> ModuleType:
    return import_module("fedtemper.deploy.api")  # only these commands need Flower


def init_coordinator(directory: str, address: str) -> None:
    _import_deployment_api().init(directory, address=address)
    output.print_text(f"Made {directory}. Next: fedtemper coordinator invite {directory} NAME")


def invite_site(directory: str, name: str, out: str | None = None) -> None:
    path = _import_deployment_api().invite(directory, name, out=out)
    output.print_text(
        f"Wrote {path}. It is a secret: send it to {name} alone, "
        f"who runs: fedtemper site join {path.name} --data PATH"
    )


def revoke_site(directory: str, name: str) -> None:
    _import_deployment_api().revoke(directory, name)
    output.print_text(f"Revoked {name}.")


def show_status(directory: str, as_json: bool = False) -> None:
    (_print_json if as_json else output.print_status)(_import_deployment_api().status(directory))


def serve(directory: str, **settings: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the sites hear of that too
    output.print_run(_import_deployment_api().serve(directory, **settings))


def evaluate_at_sites(directory: str, run: str, as_json: bool = False, **settings: Any) -> None:
    (_print_json if as_json else output.print_evaluation)(
        _import_deployment_api().evaluate(directory, run, **settings)
    )


def join(invitation: str, **settings: Any) -> None:
    if (run := _import_deployment_api().join(invitation, **settings)) is None:
        output.print_text("Nothing was found that would stop the run.")
    elif run.is_started:
        output.print_text(
            f"The final model is in {run.path}. Next: {run.format_command('predict')} IMAGES..."
        )
