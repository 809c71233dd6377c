"""The entry point. It imports only what the chosen command needs, so help, mistakes and local commands are quick."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

import swarmpulse
from swarmpulse.peers.cli.flags import Parser, with_underscores
from swarmpulse.peers.coordinator.orders import ORDERS
from swarmpulse.swarm.runtime.errors import SwarmpulseError

# Each command's function in this package, its options under `swarmpulse.peers`, and its summary. An order
# brings its own options.
_COMMANDS: dict[str, tuple[str, str | None, str]] = {
    "demo": ("roles:demo", "demo:DemoOptions", "run a coordinator and three training peers on this machine"),
    "init": ("preparing:init", "cli.preparing:InitOptions", "write a config for a model and your data"),
    "plan": ("preparing:plan", "cli.preparing:PlanOptions", "check a config, and say what its run will take"),
    "coordinator": (
        "roles:coordinator",
        "coordinator.options:CoordinatorOptions",
        "start or resume a run, and aggregate it",
    ),
    "peer": ("roles:peer", "training.options:TrainerOptions", "join a run and train"),
    "doctor": ("roles:doctor", "training.options:TrainerOptions", "say why a join fails; it takes the flags of peer"),
    "bootstrap": ("roles:bootstrap", "bootstrap:BootstrapOptions", "be an always-on entry point and relay"),
    "status": ("reading:status", "cli.reading:StatusOptions", "show a run, from --state_dir or from --initial_peers"),
    "dashboard": (
        "reading:dashboard",
        "cli.reading:DashboardOptions",
        "serve the dashboard of one state folder or several",
    ),
    "export": (
        "reading:export_table",
        "cli.reading:ExportOptions",
        "print a run's history, metrics, peers, events or steps",
    ),
    **{name: ("orders:give_order", None, summary) for name, (_, summary) in ORDERS.items()},
    "invite": ("orders:invite", "cli.orders:InvitationOptions", "print a join line with a new invitation"),
    "invitations": ("orders:invitations", "coordinator.store.run_store:RunStoreOptions", "list the invitations"),
    "publish": ("results:publish", "cli.results:PublishOptions", "write or upload a run's model, with a model card"),
    "runs": ("results:runs", "cli.results:RunsOptions", "list this machine's runs and peers, or remove one"),
}


def build_parser(chosen: str | None) -> Parser:
    parser = Parser(prog="swarmpulse", description="The metrics and control network for collaborative training.")
    parser.add_argument("--version", action="version", version=f"swarmpulse {swarmpulse.__version__}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, (function, options, summary) in _COMMANDS.items():
        command = choices.add_parser(name, help=summary, description=summary.capitalize() + ".")
        if name != chosen:
            continue
        if name in ("status", "plan", "runs"):
            command.add_argument("--json", dest="as_json", action="store_true", help="print it as JSON")
        if options is None:
            from swarmpulse.peers.cli.orders import add_order_flags

            add_order_flags(command, name)
            command.set_defaults(command=name)
        else:
            command.add_options(resolve_name(f"swarmpulse.peers.{options}"))
        command.set_defaults(run=f"{__package__}.{function}", parser=command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # peers' names come in any script, terminals do not
        words = with_underscores(arguments)
        parser = build_parser(chosen := next((word for word in words if word in _COMMANDS), None))
        parsed, extras = parser.parse_known_args(words)
        flags: dict[str, Any] = vars(parsed)
        command = flags.pop("parser", parser)
        run = flags.pop("run", None)
        if extras:
            command.refuse(extras[0])
        if run is None:
            parser.print_help()
            return 2
        _prepare_process(saves_first=chosen == "peer")
        return int(resolve_name(run)(flags))
    except SwarmpulseError as error:
        print(f"swarmpulse: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as with `| head`; without this, Python complains again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _prepare_process(*, saves_first: bool) -> None:
    from swarmpulse.swarm.runtime.logs import setup_command_logging

    setup_command_logging()
    if not saves_first:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
