"""The entry point. Nothing here imports torch, so help, mistakes and local commands answer at once."""

import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import swarmpulse
from swarmpulse.peers.bootstrap import BootstrapOptions
from swarmpulse.peers.cli import commands
from swarmpulse.peers.cli.flags import Parser, with_underscores
from swarmpulse.peers.coordinator.options import CoordinatorOptions
from swarmpulse.peers.demo import DemoOptions
from swarmpulse.peers.training.options import TrainerOptions
from swarmpulse.swarm.core.orders import EXIT_CODES
from swarmpulse.swarm.errors import SwarmpulseError
from swarmpulse.swarm.logs import setup_command_logging
from swarmpulse.swarm.options import Options

_COMMANDS: tuple[tuple[str, Callable[[dict[str, Any]], int], type[Options], tuple[str, ...], str], ...] = (
    ("demo", commands.demo, DemoOptions, (), "run a coordinator and three training peers on this machine"),
    ("coordinator", commands.coordinator, CoordinatorOptions, (), "start or resume a run, and aggregate it"),
    ("peer", commands.peer, TrainerOptions, (), "join a run and train"),
    ("doctor", commands.doctor, TrainerOptions, (), "say why a join fails; it takes the flags of peer"),
    ("bootstrap", commands.bootstrap, BootstrapOptions, (), "be an always-on entry point and relay"),
    ("status", commands.status, commands.StatusOptions, (), "show a run, from --state_dir or from --initial_peers"),
    *(
        (action, partial(commands.steering, action), commands.SteerOptions, unused, summary)
        for action, unused, summary in commands.STEERING
    ),
)


def build_parser() -> Parser:
    parser = Parser(prog="swarmpulse", description="The metrics and control network for collaborative training.")
    parser.add_argument("--version", action="version", version=f"swarmpulse {swarmpulse.__version__}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, run, options, leave_out, summary in _COMMANDS:
        command = choices.add_parser(name, help=summary, description=summary.capitalize() + ".")
        if name == "status":
            command.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")
        command.add_options(options, leave_out)
        command.set_defaults(run=run, parser=command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # peers' names come in any script, terminals do not
        parser = build_parser()
        parsed, extras = parser.parse_known_args(with_underscores(arguments))
        flags = vars(parsed)
        command, run = flags.pop("parser", parser), flags.pop("run", None)
        if extras:
            command.refuse(extras[0])
        if run is None:
            parser.print_help()
            return 2
        setup_command_logging()
        if run is not commands.peer:  # a peer saves first
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(EXIT_CODES["terminated"]))
        return int(run(flags))
    except SwarmpulseError as error:
        print(f"swarmpulse: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return EXIT_CODES["interrupted"]
    except BrokenPipeError:  # as with `| head`; without this, Python complains again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
