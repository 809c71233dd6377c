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
from swarmpulse.swarm.runtime.errors import SwarmpulseError

# Each command's function in this package, its options under `swarmpulse.peers`, and its summary.
_COMMANDS = {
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
    "stop": ("orders:stop", "cli.orders:StopOptions", "end a run, also while its coordinator is down"),
    "pause": ("orders:pause", "cli.orders:PauseOptions", "make all peers wait, or only your own"),
    "resume": ("orders:resume", "cli.orders:ResumeOptions", "let paused peers go on"),
    "checkpoint": ("orders:checkpoint", "cli.orders:CheckpointOptions", "make all peers save now"),
    "extend": ("orders:extend", "cli.orders:ExtensionOptions", "give a run more time or a higher target, or reopen it"),
    "tune": ("orders:tune", "cli.orders:TuningOptions", "change a sparse run's learning rate or batch size"),
    "rollback": ("orders:rollback", "cli.orders:RollbackOptions", "return a sparse run to an earlier step"),
    "ban": ("orders:ban", "cli.orders:BanOptions", "take a peer out of all figures"),
    "invite": ("orders:invite", "cli.orders:InvitationOptions", "print a join line with a new invitation"),
    "invitations": ("orders:invitations", "coordinator.store.run_store:RunStoreOptions", "list the invitations"),
    "revoke": ("orders:revoke", "cli.orders:RevokeOptions", "shut out the holders of an invitation"),
    "standby": ("orders:standby", "cli.orders:StandbyOptions", "authorise a standby coordinator"),
    "operator": ("orders:operator", "cli.orders:AuthoriseOptions", "authorise a key to steer from another machine"),
    "publish": ("results:publish", "cli.results:PublishOptions", "write or upload a run's model, with a model card"),
    "runs": ("results:runs", "cli.results:RunsOptions", "list this machine's runs and peers, or remove one"),
}
_SUBJECTS = {
    "ban": ("ID_OR_NAME", "the peer, as `status` shows it"),
    "revoke": ("NAME_OR_ID", "the invitation, as `invitations` lists it"),
    "standby": ("ID", "the ID that `coordinator --standby` logs"),
    "operator": ("ID", "the ID that a command with --initial_peers shows on that machine"),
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
        if name in _SUBJECTS:
            command.add_argument("subject", metavar=_SUBJECTS[name][0], help=_SUBJECTS[name][1])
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
