"""The command line. Progress goes to stderr and results to stdout."""

import io
import os
import sys
from collections.abc import Sequence

from fedtemper.cli.parser import parse_arguments
from fedtemper.errors import FedtemperError
from fedtemper.limits import convert_memory_errors
from fedtemper.terminal_text import escape_controls


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, print any expected error without a traceback, and
    return the exit code.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale's encoding may lack the letters of a name
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        command, options = parse_arguments(sys.argv[1:] if arguments is None else arguments)
        from fedtemper.cli import commands

        # For as long as the command runs, since a user's model may import its neighbours late.
        if (
            any(":" in str(options.get(name)) for name in ("model", "method", "combine", "poison", "attacks"))
            or "config" in options
        ):
            sys.path.append(os.getcwd())  # noqa: PTH109

        with convert_memory_errors():
            getattr(commands, command)(**options)
    except FedtemperError as error:
        return _fail(f"Error: {error}", error, error.exit_code)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return 0
    except OSError as error:
        is_a_wrong_path = isinstance(
            error, FileNotFoundError | NotADirectoryError | IsADirectoryError | PermissionError
        )
        return _fail(f"Error: {error}", error, 2 if is_a_wrong_path else 1)
    except KeyboardInterrupt as error:
        return _fail("Stopped.", error, 130)
    return 0


def _fail(message: str, error: BaseException, code: int) -> int:
    print(escape_controls("\n".join([message, *getattr(error, "__notes__", ())])), file=sys.stderr)
    return code
