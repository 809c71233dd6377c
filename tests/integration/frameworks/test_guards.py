"""The guards in all three styles, with and without a swarm."""

import itertools
import math
import os
import signal
import time

import lightning
import psutil
import pytest
import torch

import swarmpulse
from support import lines_with, wait_until
from support.styles import POINTS, STYLES, Regression, checkpoints, fit
from swarmpulse import TerminateOnNaNCallback, TimeCallback, TimeoutTerminateCallback, TrainState
from swarmpulse.swarm.control.time_limit import TimeLimit

pytestmark = pytest.mark.floors
every_style = pytest.mark.parametrize("style", STYLES)
NAN = float("nan")


def age():
    return time.time() - psutil.Process().create_time()


def at_batch(number, action):
    return Regression(lambda model, loss: action(model, loss) if model.batches == number else None)


@pytest.fixture
def skip_ahead(monkeypatch):
    """Moves the clock that the guards read."""

    class Clock:
        offset, sleep = 0, time.sleep

        @classmethod
        def monotonic(cls):
            return time.monotonic() + cls.offset

        @classmethod
        def time(cls):
            return time.time() + cls.offset

    for module in "controller", "resting":
        monkeypatch.setattr(f"swarmpulse.peers.loop.{module}.time", Clock)
    return lambda seconds: setattr(Clock, "offset", Clock.offset + seconds)


def test_a_time_limit_leaves_room_for_the_longest_recent_step():
    limit = TimeLimit(stop_time=100)
    for seconds in 30, 10:
        limit.note_step(seconds)
    assert [limit.has_room(now) for now in (69, 70)] == [True, False]


@every_style
def test_the_time_limit_saves_and_gives_124(tmp_path, style, skip_ahead):
    guard = TimeoutTerminateCallback(f"{age() + 4 * 3600}s", pre_terminate_time=10, exit=False)
    model = Regression(lambda *_: skip_ahead(3600))
    fit(style, model, tmp_path, guards=[guard])
    assert (model.batches, guard.exit_code) == (3, 124)
    assert [weight.tolist() for weight in checkpoints(tmp_path)] == [model.linear.weight.tolist()]


@pytest.mark.parametrize("style", STYLES[1:])
def test_a_callback_exits_by_itself_but_only_when_the_limit_was_the_cause(tmp_path, style, skip_ahead):
    on_the_last_step = TimeoutTerminateCallback()
    fit(style, at_batch(3, lambda *_: skip_ahead(10**6)), tmp_path, guards=[on_the_last_step], steps=3)
    assert on_the_last_step.exit_code == 0
    with pytest.raises(SystemExit) as ended:
        fit(style, Regression(), tmp_path, guards=[TimeoutTerminateCallback()], steps=3)
    assert ended.value.code == 124


def test_the_clock_counts_from_process_start_and_slurm_can_shorten_it(monkeypatch, coordinate, join):
    with TimeoutTerminateCallback(f"{age() - 0.5}s", 0) as guard:
        assert guard.should_stop()
    with TimeoutTerminateCallback(240, 10) as guard:
        assert not guard.should_stop()
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 500))
    with TimeoutTerminateCallback(240, 10) as guard, join(coordinate(), pre_terminate_time=10) as peer:
        assert peer.should_stop() and guard.should_stop()
    assert (guard.exit_code, peer.exit_code) == (124, 124)


def test_bad_limits_are_explained():
    with pytest.raises(swarmpulse.ConfigError, match="total_time_limit: 'soon' is not a duration"):
        TimeoutTerminateCallback("soon")
    with pytest.raises(swarmpulse.ConfigError, match="leaves nothing"):
        TimeoutTerminateCallback(5, 10)


@every_style
@pytest.mark.parametrize(
    ("number", "code", "swarm"),
    [(signal.SIGTERM, 143, True), (signal.SIGTERM, 143, False), (signal.SIGUSR1, 124, False)],
)
def test_signals_save_and_stop(tmp_path, coordinate, join, style, number, code, swarm):
    before, model = signal.getsignal(number), at_batch(2, lambda *_: os.kill(os.getpid(), number))
    if swarm:
        with join(coordinate()) as ender:
            fit(style, model, tmp_path / "out", peer=ender)
    else:
        fit(style, model, tmp_path / "out", guards=[ender := TimeoutTerminateCallback(exit=False)])
    assert (model.batches, ender.exit_code, len(checkpoints(tmp_path / "out"))) == (2, code, 1)
    assert signal.getsignal(number) == before


@every_style
@pytest.mark.parametrize("bad", [NAN, math.inf])
def test_divergence_keeps_the_last_good_checkpoint_and_tells_the_swarm(tmp_path, coordinate, join, style, bad):
    coordinator, guard = coordinate(), TerminateOnNaNCallback(exit=False)
    model = at_batch(4, lambda _, loss: loss * bad)
    with join(coordinator, stop_on_nan=False) as peer:
        fit(style, model, tmp_path / "out", peer=peer, guards=[guard], save_every=2)
    assert (model.batches, guard.exit_code, peer.exit_code) == (4, 4, 4)
    (kept,) = checkpoints(tmp_path / "out")
    assert kept.isfinite().all() and kept.any()
    wait_until(lambda: [each.ending for each in coordinator.status().peers] == ["diverged"])


@pytest.mark.parametrize("style", STYLES[1:])
def test_a_finite_loss_with_a_ruinous_gradient_is_not_saved_either(tmp_path, style):
    model = at_batch(4, lambda model, loss: loss + (model.linear.weight * 0).sum().sqrt())
    with pytest.raises(SystemExit) as ended:
        fit(style, model, tmp_path, guards=[TerminateOnNaNCallback()], save_every=2)
    (kept,) = checkpoints(tmp_path)
    assert (ended.value.code, bool(kept.isfinite().all())) == (4, True)


def test_a_tensor_a_mapping_or_nothing_is_checked():
    with TerminateOnNaNCallback() as guard:
        assert not any(guard.should_stop(each) for each in (None, {}, 1.0, {"loss": torch.ones(3)}))
        assert guard.should_stop({"loss": torch.tensor([1.0, NAN])})
        assert (guard.should_save, guard.exit_code) == (False, 4)


def test_an_overflow_that_the_scaler_skips_is_not_divergence_unless_it_never_ends():
    with TerminateOnNaNCallback() as guard:
        scaler = torch.amp.GradScaler("cpu")
        assert not any(guard.should_stop(loss, scaler=scaler) for loss in [math.inf] * 20 + [1.0] + [NAN] * 20)
        assert guard.should_stop(NAN, scaler=scaler)


def test_lightning_trains_through_a_real_scalers_skipped_step(tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = at_batch(2, lambda _, loss: loss * math.inf)

        def training_step(self, points, _):
            return self.model(points)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    scaler, module = torch.amp.GradScaler("cpu", init_scale=8), Module()
    precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    trainer = lightning.Trainer(
        default_root_dir=tmp_path, max_epochs=1, plugins=[precision], callbacks=[TerminateOnNaNCallback()]
    )
    trainer.fit(module, torch.utils.data.DataLoader(POINTS, batch_size=8))
    assert (module.model.batches, scaler.get_scale()) == (8, 4)


def test_validation_inside_an_epoch_does_not_reset_the_training_timer(tmp_path):
    model = Regression()
    timer = TimeCallback(clock=lambda: model.batches)
    trainer = fit("lightning", model, tmp_path, guards=[timer], steps=8, evaluate_every=3)
    assert timer.times == {"train_time": 8, "val_time": 0}
    assert trainer.callback_metrics["train_time"] == 8
    type(trainer.lightning_module).test_step = lambda *_: setattr(model, "batches", model.batches + 1)
    assert trainer.test(trainer.lightning_module, torch.utils.data.DataLoader(POINTS, 32)) == [{"test_time": 2}]


def test_times_reach_trainers_log(tmp_path):
    model = Regression()
    timer = TimeCallback(clock=lambda: model.batches)
    trainer = fit("trainer", model, tmp_path, guards=[timer], steps=16, evaluate_every=3)
    trainer.predict(trainer.eval_dataset)
    history = trainer.state.log_history
    assert [entry["train_time"] for entry in history if "train_time" in entry] == [8, 8]
    assert all(any(entry.get(name, 0) > 0 for entry in history) for name in ("val_time", "test_time"))


def test_a_plain_loop_times_its_phases(log):
    timer = TimeCallback(clock=itertools.count().__next__)
    with timer.timing("train"), timer.timing("val"):
        pass
    assert lines_with(log, "_time: ") == ["val_time: 1.00 s", "train_time: 3.00 s"]


def test_train_state_is_safe_at_first_counts_and_restores():
    state = TrainState(10, clock=iter([0, 2, 50, 54, 60, 63]).__next__)
    assert (state.step, state.elapsed_time, state.wps, state.avg_wps, state.eta, state.eval_perplexity) == (
        0,
        0,
        0,
        0,
        None,
        None,
    )
    for tokens in 200, 100:
        state.start_step()
        state.end_step(tokens)
    state.end_evaluation(math.log(7))
    restored = TrainState(10)
    restored.load_state_dict(state.state_dict())
    assert state.wps == 25
    for each in state, restored:
        assert (each.step, each.elapsed_time, each.n_seen_tokens, each.avg_wps, each.eta) == (2, 6, 300, 50, 24)
        assert each.eval_perplexity == pytest.approx(7)
    with pytest.raises(swarmpulse.ConfigError, match="newer swarmpulse"):
        restored.load_state_dict(state.state_dict() | {"format": 2})


def test_a_peer_meters_with_a_train_state_and_is_not_credited_for_what_it_restores(coordinate, join):
    coordinator, earlier = coordinate(max_steps=100), TrainState()
    earlier.end_step(1000)
    peer = join(coordinator)
    peer.train_state.load_state_dict(earlier.state_dict())
    peer.report(step=2, tokens=5)
    assert (peer.train_state.n_seen_tokens, peer.train_state.max_steps) == (1005, 100)
    assert wait_until(lambda: coordinator.status().tokens_total) == 5


def test_one_seed_gives_one_sequence():
    import random

    import numpy

    draws = []
    for seed in 1, 1, 2:
        swarmpulse.set_random_seed(seed)
        draws.append((random.random(), numpy.random.rand(), torch.rand(1).item()))
    assert draws[0] == draws[1] and not set(draws[0]) & set(draws[2])


def test_a_slow_close_names_its_culprit(log, monkeypatch):
    monkeypatch.setattr("swarmpulse.swarm.runtime.closing._SLOW", 0)

    class Slow:
        def close(self):
            wait_until(lambda: "Still waiting for the uploader to close." in log)

    with swarmpulse.logged_closing(Slow(), "the uploader"):
        pass
    lines = lines_with(log, "the uploader")
    assert (lines[0], lines[-1]) == ("Closing the uploader.", "Closed the uploader.")


@pytest.mark.parametrize("style", STYLES[1:])
def test_a_harmless_nan_does_not_disable_checkpoints_when_no_guard_stops_on_it(tmp_path, style):
    model = at_batch(2, lambda _, loss: loss + NAN)
    fit(style, model, tmp_path, guards=[TimeoutTerminateCallback()], steps=4, save_every=4)
    assert len(checkpoints(tmp_path)) == 1


def test_a_signal_that_also_kills_the_loaders_workers_does_not_crash_the_step():
    with TimeoutTerminateCallback() as guard:
        loader = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
        next(loader)
        worker = psutil.Process(loader._workers[0].pid)
        os.kill(os.getpid(), signal.SIGTERM)
        worker.kill()
        wait_until(lambda: worker.status() == psutil.STATUS_ZOMBIE)
        assert (guard.should_stop(), guard.exit_code) == (True, 143)
