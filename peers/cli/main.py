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
from swarmpulse.peers.cli import commands, orders
from swarmpulse.peers.cli.flags import Parser, with_underscores
from swarmpulse.peers.coordinator.books import Books
from swarmpulse.peers.coordinator.options import CoordinatorOptions
from swarmpulse.peers.demo import DemoOptions
from swarmpulse.peers.training.options import TrainerOptions
from swarmpulse.swarm.core.orders import EXIT_CODES
from swarmpulse.swarm.errors import SwarmpulseError
from swarmpulse.swarm.logs import setup_command_logging
from swarmpulse.swarm.options import Options

_COMMANDS: tuple[tuple[str, Callable[[dict[str, Any]], int], type[Options], str], ...] = (
    ("demo", commands.demo, DemoOptions, "run a coordinator and three training peers on this machine"),
    ("coordinator", commands.coordinator, CoordinatorOptions, "start or resume a run, and aggregate it"),
    ("peer", commands.peer, TrainerOptions, "join a run and train"),
    ("doctor", commands.doctor, TrainerOptions, "say why a join fails; it takes the flags of peer"),
    ("bootstrap", commands.bootstrap, BootstrapOptions, "be an always-on entry point and relay"),
    ("status", commands.status, commands.StatusOptions, "show a run, from --state_dir or from --initial_peers"),
    ("stop", orders.stop, orders.StopOptions, "end a run, also while its coordinator is down"),
    ("pause", partial(orders.plain_decision, Books.pause), orders.DecisionOptions, "make all peers wait"),
    ("resume", partial(orders.plain_decision, Books.resume), orders.DecisionOptions, "let them go on"),
    ("checkpoint", partial(orders.plain_decision, Books.checkpoint), orders.DecisionOptions, "make all peers save now"),
    ("extend", orders.extend, orders.ExtensionOptions, "give a run more time or a higher target, or reopen it"),
    ("ban", partial(orders.change_list, Books.ban), orders.ListOptions, "take a peer out of all figures"),
    ("invite", orders.invite, orders.InvitationOptions, "print a join line with a new invitation"),
    ("invitations", orders.invitations, orders.BooksOptions, "list the invitations"),
    ("revoke", partial(orders.change_list, Books.revoke), orders.ListOptions, "shut out the holders of an invitation"),
    ("standby", partial(orders.change_list, Books.add_standby), orders.ListOptions, "authorise a standby coordinator"),
)
_SUBJECTS = {
    "ban": ("ID_OR_NAME", "the peer, as `status` shows it"),
    "revoke": ("NAME_OR_ID", "the invitation, as `invitations` lists it"),
    "standby": ("ID", "the ID that `coordinator --standby` logs"),
}


def build_parser() -> Parser:
    parser = Parser(prog="swarmpulse", description="The metrics and control network for collaborative training.")
    parser.add_argument("--version", action="version", version=f"swarmpulse {swarmpulse.__version__}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, run, options, summary in _COMMANDS:
        command = choices.add_parser(name, help=summary, description=summary.capitalize() + ".")
        if name == "status":
            command.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")
        if name in _SUBJECTS:
            command.add_argument("subject", metavar=_SUBJECTS[name][0], help=_SUBJECTS[name][1])
        command.add_options(options)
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
