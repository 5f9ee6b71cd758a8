"""`python -m torch_pcops run`: an untouched script, with the old module names importable.

The script replaces this process, so it sees the `__main__`, `sys.path` and signals of a plain run.
The import hook travels in the environment, and so reaches every Python process that it starts.
"""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from torch_pcops.compat._hook.finder import NAMES, VERSIONS, install


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m torch_pcops run",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE | COMMAND) [ARGS ...]",
        description="Runs a program that imports pointnet2_ops, torchsparse or their like.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--override",
        action="append",
        default=[],
        choices=sorted(NAMES),
        metavar="NAME",
        help="serve this module even though another of its name is installed; may be repeated",
    )
    parser.add_argument("--torchsparse", choices=list(VERSIONS), help="the version to serve")
    parser.add_argument(
        "--placeholder",
        action="append",
        default=[],
        metavar="NAME",
        help="let this missing module import, and raise when it is called; may be repeated",
    )
    parser.add_argument("-m", dest="module", action="store_true", help="run a module")
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        help="a Python script, a module or a command such as torchrun, and its arguments",
    )
    return parser


def _interpreter() -> list[str]:
    """This Python, with the options (such as -u) that came before `-m torch_pcops`."""
    before = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    return [sys.executable, *(before[:-1] if before[-1:] == ["-m"] else ())]


def main(argv: Sequence[str]) -> NoReturn:
    """Runs the command line that follows `run`."""
    parser = _parser()
    options = parser.parse_args(argv)
    if not options.program:
        parser.error("name a script to run")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's -E, -I and -S options would switch the import hook off")

    program = options.program[0]
    if options.module:
        command = [*_interpreter(), "-m", *options.program]
    elif os.path.exists(program) and (program.endswith(".py") or not shutil.which(program)):
        command = [*_interpreter(), *options.program]
    elif shutil.which(program):
        command = options.program
    else:
        parser.error(f"{program} is neither a Python script nor an executable command")

    folders = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    choices = {
        "override": options.override,
        "torchsparse": options.torchsparse,
        "placeholders": options.placeholder,
    }
    given = {name: value for name, value in choices.items() if value}
    try:
        install(**given)
    except ValueError as error:
        parser.error(str(error))
    os.environ["PCOPS_COMPAT"] = json.dumps(
        json.loads(os.environ.get("PCOPS_COMPAT", "{}")) | given
    )
    os.execvp(command[0], command)
