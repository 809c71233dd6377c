"""The private members of hivemind that we rely on. When one goes, this says which, before a run goes wrong."""

import ast
import re
from importlib import import_module
from inspect import getmembers, isclass
from pathlib import Path

from support import ROOT
from swarmpulse.swarm.dht import hivemind

PRIVATE = re.compile(r"_[A-Za-z]\w*(?<!__)")
RELIED_ON = {
    "averaging/averager.py": "_get_current_state_from_host_process _inner_pipe",
    "compression/serialization.py": "_BASE_COMPRESSION_TYPES",
    "dht/crypto.py": "_PUBLIC_KEY_RE _private_key",
    "dht/dht.py": "_outer_pipe",
    "optim/grad_averager.py": "_anchor_batch_size _local_accumulators",
    "optim/optimizer.py": """
        _average_gradients_and_load_into_optimizer _begin_averaging_gradients _load_local_gradients_into_optimizer
        _make_progress_tracker _maybe_schedule_gradient_averaging _maybe_schedule_state_averaging
        _should_check_synchronization_on_update _should_load_state_from_peers _update_global_epoch
    """,
    "optim/progress_tracker.py": "_local_public_key _parse_swarm_progress_data",
    "optim/state_averager.py": "_update_scheduler",
    "p2p/p2p_daemon.py": "_UNIX_SOCKET_PREFIX _client _make_process_args",
    "p2p/p2p_daemon_bindings/control.py": "_ensure_persistent_conn _handler_tasks _pending_calls _read_task",
    "utils/mpfuture.py": "_update_lock",
}


def members_in(path):
    """The names that a file defines or assigns."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            yield getattr(node, "attr", None) or node.id


def overrides_in(files):
    for file in files:
        module = import_module(
            ".".join(["swarmpulse", *file.relative_to(ROOT).parent.parts, file.stem]).removesuffix(".__init__")
        )
        for ours in (each for _, each in getmembers(module, isclass) if each.__module__ == module.__name__):
            theirs = {name for base in ours.__mro__ if base.__module__.startswith("hivemind") for name in vars(base)}
            yield from theirs & vars(ours).keys()


def test_each_is_still_there():
    root = Path(hivemind.__file__).parent
    gone = {file: set(names.split()) - set(members_in(root / file)) for file, names in RELIED_ON.items()}
    assert {file: names for file, names in gone.items() if names} == {}


def test_the_list_is_whole():
    """It has each private name that our code uses and does not define, and each that overrides one of hivemind's."""
    files = [*ROOT.glob("swarm/dht/*.py"), *ROOT.glob("swarm/allreduce/peer/*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    foreign = {node.attr for node in attributes if not (isinstance(node.value, ast.Name) and node.value.id == "self")}
    undefined = {node.attr for node in attributes} - {name for file in files for name in members_in(file)}
    of_torch_and_python = {"_abc_impl", "_config", "_opt_called", "_replace", "_version"}
    assert "_update_global_epoch" in overrides_in(files)
    used = set(filter(PRIVATE.fullmatch, foreign | undefined | set(overrides_in(files)))) - of_torch_and_python
    assert used - set(" ".join(RELIED_ON.values()).split()) == set()
