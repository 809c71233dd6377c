"""A panel that stays in place on a terminal, instead of the scrolling log."""

import io
import os
import sys
import time
from collections import deque
from contextlib import ExitStack, closing

from rich.console import Console
from rich.live import Live

from swarmpulse.peers.peer.pause_switch import flip, is_paused
from swarmpulse.peers.peer.peer import Peer
from swarmpulse.peers.volunteer.keyboard import Keyboard, in_foreground
from swarmpulse.peers.volunteer.panel import PanelState, panel
from swarmpulse.swarm.runtime.logs import diverting_routine_lines
from swarmpulse.swarm.runtime.progress_bar import showing_progress_through
from swarmpulse.swarm.runtime.worker import Worker

_PERIOD = 0.5
_SPEED_OVER = 40  # traffic speeds are averaged over this many periods


def is_terminal() -> bool:
    """Whether to show the panel: stderr is a terminal that can redraw it, and debug logging is off."""
    wants_log = os.environ.get("LOGURU_LEVEL", "").upper() in ("TRACE", "DEBUG")
    return os.name == "posix" and in_foreground(2) and not Console(stderr=True).is_dumb_terminal and not wants_log


class LiveView:
    """The live panel. Warnings, the join line and the receipt are printed above it. Set `peer` once there is one."""

    def __init__(self) -> None:
        self.peer: Peer | None = None
        self._news = "Starting.", time.monotonic()
        self._totals: deque[tuple[float, int, int]] = deque(maxlen=_SPEED_OVER)
        self._stack = stack = ExitStack()
        self._keyboard = stack.enter_context(closing(Keyboard()))
        console = Console(stderr=True, soft_wrap=True)  # so that the join line can be copied as one
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty())
        stack.enter_context(self._live)
        console.show_cursor()  # a process that is killed could not restore a hidden cursor
        stack.enter_context(diverting_routine_lines(self._tell))
        stack.enter_context(showing_progress_through(self._tell))
        self._worker = Worker("live view", self._turn)
        self._worker.start()

    def close(self) -> None:
        self._worker.close(timeout=2)
        self._stack.close()

    def give_back_keyboard(self) -> None:
        """Restores the terminal's input mode, for a signal handler that is about to end the process."""
        self._worker.close()
        self._keyboard.close()

    def _tell(self, news: str) -> None:
        self._news = news, time.monotonic()

    def _turn(self) -> float:
        if not in_foreground(2):
            self._give_way_to_plain_lines()
            return _PERIOD
        news, told_at = self._news
        state = PanelState(news, time.monotonic() - told_at, keys="Ctrl-C leaves")
        if (peer := self.peer) is not None:  # before that, a signal might leave the terminal unrestored
            if "p" in self._keyboard.pressed().lower():
                flip(peer.state_dir, paused=not is_paused(peer.state_dir))
            state = self._with_peer(state, peer)
        self._live.update(panel(state), refresh=True)
        return _PERIOD

    def _give_way_to_plain_lines(self) -> None:
        """Returns to plain logging after Ctrl-Z and `bg`. The panel is not erased: those lines are now the shell's."""
        self._worker.closing = True
        self._live.console.file = io.StringIO()
        self._stack.close()

    def _with_peer(self, state: PanelState, peer: Peer) -> PanelState:
        assert peer.participant is not None
        report = peer.participant.preview()
        poller = peer.participant.poller
        now = time.monotonic()
        self._totals.append((now, report.bytes_sent or 0, report.bytes_received or 0))
        (began, sent_before, received_before), (_, sent, received) = self._totals[0], self._totals[-1]
        seconds = max(now - began, _PERIOD)
        verb = "resumes" if is_paused(peer.state_dir) else "pauses"
        return state._replace(
            run_id=peer.run_id,
            report=report,
            standing=peer.standing,
            is_banned=poller is not None and poller.is_banned,
            speeds=((sent - sent_before) / seconds, (received - received_before) / seconds),
            keys=f"P {verb} · " * self._keyboard.is_ours + "Ctrl-C saves and leaves",
        )


def _leave_the_panel_to_the_parent() -> None:
    """Restores a forked child's plain streams, or it would draw a stale panel or wait for a lock that nobody frees."""
    sys.stdout = getattr(sys.stdout, "rich_proxied_file", sys.stdout)
    sys.stderr = getattr(sys.stderr, "rich_proxied_file", sys.stderr)


if os.name == "posix":
    os.register_at_fork(after_in_child=_leave_the_panel_to_the_parent)
