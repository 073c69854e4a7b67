"""The `fusenorm` command."""

import argparse
import sys
from collections.abc import Sequence

from fusenorm import _info
from fusenorm._bench import command


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fusenorm", description="Inspect and time fusenorm.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions, back ends and hardware")
    command.add_arguments(commands.add_parser("bench", help="time us, a copy and the peers"))
    arguments = parser.parse_args(argv)
    try:
        if arguments.command == "bench":
            command.run(arguments)
        else:
            print("\n".join(f"{name + ':':<21}{value}" for name, value in _info.facts().items()))
    except (ValueError, OSError) as error:
        print(f"fusenorm {arguments.command}: {error}", file=sys.stderr)
        return 1
    return 0
