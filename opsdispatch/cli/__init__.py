"""The `opsdispatch` command."""

import argparse
from collections.abc import Sequence

from opsdispatch.cli import info


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="opsdispatch")
    commands = parser.add_subparsers(required=True, metavar="command")
    info.add_to(commands.add_parser("info", help="list the backends, devices and kernels"))
    arguments = parser.parse_args(argv)
    status: int = arguments.run(arguments)
    return status
