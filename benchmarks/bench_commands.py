"""How soon the command line answers when there is nothing to compute."""

import subprocess
import sys

from common import seconds


def _answer(*arguments):
    command = [sys.executable, "-m", "fedtemper", *arguments]
    return seconds(lambda: subprocess.run(command, capture_output=True)), " ".join(arguments)


def help():
    return _answer("train", "--help")


def mistyped_flag():
    return _answer("train", "--round", "3")
