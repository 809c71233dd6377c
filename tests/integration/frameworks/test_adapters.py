"""The callbacks, with a real coordinator, in this process."""

import signal
import threading

import lightning
import pytest
import torch
import transformers

import swarmpulse
from support import LOOPBACK, wait_until
from support.styles import POINTS, STYLES, Regression, checkpoints, fit
from swarmpulse.peers.frameworks.counting import StepCounts

pytestmark = pytest.mark.floors
FRAMEWORKS = STYLES[1:]
UNTRAINED_LOSS = Regression()(POINTS)["loss"].item()


def final_status(coordinator, peer):
    peer.close()
    return wait_until(lambda: [each.state for each in coordinator.status().peers] == ["left"] and coordinator.status())


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("style", FRAMEWORKS)
def test_accumulation_changes_neither_loss_nor_samples(coordinate, join, tmp_path, style, accumulate):
    coordinator, model = coordinate(), Regression()
    peer = join(coordinator)
    fit(style, model, tmp_path, peer=peer, steps=1, batch=64 // accumulate, accumulate=accumulate, evaluate_every=1)
    status = final_status(coordinator, peer)
    assert (status.step, status.samples_total, status.tokens_total) == (1, 64, None)
    assert status.loss == pytest.approx(UNTRAINED_LOSS)
    assert status.eval_loss == pytest.approx(model(POINTS)["loss"].item())
    assert (status.peers[0].device, peer.exit_code) == ("cpu", 0)


@pytest.mark.parametrize(("accumulate", "smoothing"), [(1, 0.0), (4, 0.0), (4, 0.1)])
def test_a_language_model_publishes_the_loss_that_trainer_logs(coordinate, join, tmp_path, accumulate, smoothing):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_layer=1, n_embd=8, n_head=1, bos_token_id=0, eos_token_id=0)
    masks = torch.arange(12) < torch.arange(5, 13)[:, None]
    ids = torch.randint(50, masks.shape)
    rows = [
        {"input_ids": row, "attention_mask": mask.long(), "labels": row.masked_fill(~mask, -100)}
        for row, mask in zip(ids, masks, strict=True)
    ]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=1,
        per_device_train_batch_size=8 // accumulate,
        gradient_accumulation_steps=accumulate,
        label_smoothing_factor=smoothing,
        save_strategy="no",
        use_cpu=True,
    )
    coordinator = coordinate()
    peer = join(coordinator)
    callback = swarmpulse.TransformersCallback(peer, metrics=["eval_runtime"])
    trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, None, rows, callbacks=[callback])
    logged = trainer.train().training_loss
    assert [next(iter(entry)) for entry in trainer.state.log_history] == ["train_runtime"]
    results = trainer.evaluate(rows)
    status = final_status(coordinator, peer)
    assert (status.loss, status.samples_total, status.tokens_total) == (pytest.approx(logged), 8, masks.sum())
    assert status.eval_perplexity == pytest.approx(torch.tensor(results["eval_loss"]).exp().item())
    assert status.user_metrics == {"eval_runtime": results["eval_runtime"]}


@pytest.mark.parametrize("style", FRAMEWORKS)
def test_a_stop_in_mid_accumulation_ends_on_a_step_with_a_checkpoint_that_resumes(coordinate, join, tmp_path, style):
    coordinator = coordinate()
    peer = join(coordinator)

    def stop_at_the_sixth(model, loss):
        if model.batches == 6:
            coordinator.stop()
            wait_until(lambda: peer._link.participant.orders.stop)

    model = Regression(stop_at_the_sixth)
    fit(style, model, tmp_path / "out", peer=peer, batch=4, accumulate=4, evaluate_every=1)
    assert (model.batches, peer.exit_code) == (8, 0)
    assert [weight.tolist() for weight in checkpoints(tmp_path / "out")] == [model.linear.weight.tolist()]
    losses = []
    trainer = fit(
        style,
        Regression(lambda _, loss: losses.append(loss.item())),
        tmp_path / "out",
        steps=3,
        batch=4,
        accumulate=4,
        resume=True,
    )
    assert (trainer.state if style == "trainer" else trainer).global_step == 3
    assert len(losses) == 4


@pytest.mark.parametrize("style", FRAMEWORKS)
def test_a_pause_saves_and_waits(coordinate, join, tmp_path, style):
    coordinator, seen = coordinate(), []
    peer = join(coordinator)

    def decide_and_track(action):
        getattr(coordinator, action)("test")

    def pause_at_the_second(model, loss):
        if model.batches == 2:
            decide_and_track("pause")
            wait_until(lambda: peer._link.participant.orders.paused)

    def resume_once_saved():
        try:
            wait_until(lambda: [*tmp_path.glob("out/*.ckpt"), *tmp_path.glob("out/*/trainer_state.json")])
            wait_until(lambda: [each.state for each in coordinator.status().peers] == ["paused"])
            seen.append(model.batches)
        finally:
            decide_and_track("resume")

    model, organiser = Regression(pause_at_the_second), threading.Thread(target=resume_once_saved)
    organiser.start()
    fit(style, model, tmp_path / "out", peer=peer, steps=5)
    organiser.join()
    assert (seen, model.batches) == ([2], 5)


@pytest.mark.parametrize("style", STYLES)
def test_a_checkpoint_of_an_averaging_peer_resumes_with_its_loss_and_step(coordinate, join, tmp_path, style):
    task, seen = {"target_batch_size": 8}, []

    def loss_of(model):
        return (model.linear(POINTS) - POINTS.sum(dim=1, keepdim=True)).square().mean().item()

    with join(coordinate("before", task=task, max_steps=20)) as peer:
        fit(style, Regression(), tmp_path / "out", peer=peer, averaging=True)
    with join(coordinate("after", task=task, max_steps=23)) as peer:
        model = Regression(lambda model, _: seen.append((peer.shared_model.optimizer.local_epoch, loss_of(model))))
        fit(style, model, tmp_path / "out", peer=peer, averaging=True, resume=True)
    assert sorted({step for step, _ in seen}) == [20, 21, 22]
    assert max(loss for _, loss in seen) < UNTRAINED_LOSS / 5


@pytest.mark.parametrize("style", FRAMEWORKS)
def test_a_run_that_has_ended_overwrites_no_checkpoint(coordinate, join, tmp_path, style):
    coordinator, model = coordinate(), Regression()
    coordinator.stop()
    assert coordinator.wait(60)
    fit(style, model, tmp_path / "out", peer=join(coordinator))
    assert model.batches <= 1
    assert checkpoints(tmp_path / "out") == []


def test_manual_optimization_that_returns_nothing_still_reports_its_loss(coordinate, join, tmp_path):
    class Manual(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.automatic_optimization = Regression(), False

        def training_step(self, batch, _):
            self.manual_backward(self.model(batch[0])["loss"])
            self.optimizers().step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    coordinator = coordinate()
    peer = join(coordinator)
    trainer = lightning.Trainer(default_root_dir=tmp_path, max_steps=1, callbacks=[swarmpulse.LightningCallback(peer)])
    trainer.fit(Manual(), torch.utils.data.DataLoader(torch.utils.data.TensorDataset(POINTS), batch_size=64))
    status = final_status(coordinator, peer)
    assert (status.loss, status.samples_total) == (pytest.approx(UNTRAINED_LOSS), 64)


def test_user_metrics_are_bounded(coordinate, join):
    peer = join(coordinate())
    for metrics in {"a b": 1.0}, {f"m{number}": 1.0 for number in range(33)}:
        with pytest.raises(ValueError, match="up to 32 metrics"):
            peer.report_metrics(metrics)


def test_a_fresh_peers_weights_do_not_replace_a_resumed_checkpoint(coordinate, join, tmp_path, machine):
    task = {"target_batch_size": 8, "timing": {"matchmaking_time": 1, "averaging_timeout": 5}}
    with join(coordinate("before", task=task, max_steps=20)) as peer:
        earlier = fit("lightning", trained := Regression(), tmp_path / "out", peer=peer, averaging=True)
    coordinator, first = coordinate("after", task=task), []
    fresh = "import swarmpulse, sys, time, torch; swarmpulse.join(sys.argv[1], host_maddrs=sys.argv[2]).optimizer("
    fresh += "torch.nn.Linear(4, 1), lambda params: torch.optim.SGD(params, 0.05)); print('serving', flush=True); "
    machine.python("-c", fresh + "time.sleep(300)", coordinator.addresses[0], LOOPBACK).wait_for("serving")
    peer = join(coordinator)
    wait_until(lambda: peer._link.participant.member.node.dht.get("after_state_averager.all_averagers", latest=True))
    model = Regression(lambda model, _: first.append(model.linear.weight.tolist()))
    fit("lightning", model, tmp_path / "out", peer=peer, averaging=True, resume=True, steps=earlier.global_step + 1)
    assert first[0] == trained.linear.weight.tolist()


def test_the_stop_checkpoint_survives_beside_trainers_best_one(tmp_path):
    rows = [{"points": point} for point in POINTS]
    every = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
    arguments = transformers.TrainingArguments(tmp_path, max_steps=99, save_total_limit=1, use_cpu=True, **every)
    model = Regression(lambda model, _: signal.raise_signal(signal.SIGUSR1) if model.batches == 3 else None)
    callbacks = [swarmpulse.TimeoutTerminateCallback(exit=False)]
    transformers.Trainer(model, arguments, None, rows, rows, callbacks=callbacks).train()
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]


@pytest.mark.parametrize(
    "batch",
    [
        POINTS[:5],
        [POINTS[:5], POINTS[:5, 0]],
        {"meta": 7, "pixels": POINTS[:5]},
        (["a text"] * 5, POINTS[:5]),
        ((torch.zeros(3, 8, 8),) * 5, ({"boxes": POINTS[:2]},) * 5),
    ],
)
def test_samples_are_found_in_common_batches(batch):
    assert StepCounts().add_batch(batch) == 5
