"""Models and programs as engineers really have them, with each sync method."""

import copy
import signal
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

import swarmpulse
from support import METHODS, lines_with, wait_until
from support.sparse import kept
from swarmpulse.peers.training.options import TrainerOptions
from swarmpulse.peers.volunteer.volunteering import volunteer

TASK = {"target_batch_size": 16, "optimizer": {"learning_rate": 0.02}}
TASK["timing"] = {"matchmaking_time": 1, "averaging_timeout": 5}


@pytest.fixture(params=METHODS)
def run_of(request, coordinate):
    return lambda model, **options: coordinate(task=TASK, model=model if request.param == "sparse" else None, **options)


def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))


def take_batch(peer, model, optimizer):
    points = torch.randn(8, 4, dtype=next(model.parameters()).dtype)
    loss = (model(points) - points.sum(dim=1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step(batch_size=8)
    optimizer.zero_grad()
    peer.report(step=optimizer.local_epoch, loss=loss, samples=8)
    return loss.item()


def fit(peer, model):
    optimizer, losses = peer.optimizer(model), []
    while not peer.should_stop():
        losses.append(take_batch(peer, model, optimizer))
    return losses


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
def test_a_half_precision_model_trains_and_its_final_weights_are_kept(run_of, join, dtype):
    coordinator = run_of(layers().to(dtype), max_steps=40, checkpoint_every=1000)
    model = layers().to(dtype)
    with join(coordinator) as peer:
        losses = fit(peer, model)
    assert sum(losses[-10:]) < sum(losses[:10]) / 2 and coordinator.wait(60)
    final = kept(coordinator.state_dir)
    assert all(torch.equal(final[name].to(dtype), each) for name, each in model.named_parameters())


def test_the_optimizer_works_outside_the_main_thread_and_leaves_ctrl_c_alone(run_of, join):
    coordinator, handler = run_of(layers(), max_steps=3), signal.getsignal(signal.SIGINT)

    def trial():
        with join(coordinator) as peer:
            fit(peer, layers())
        return peer.reason

    with ThreadPoolExecutor(1) as sweep:
        assert sweep.submit(trial).result() == "reached step 3"
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_change_of_the_trainable_parameters_stops_the_next_step(run_of, join):
    def half_frozen():
        model = layers()
        model[0].requires_grad_(False)
        return model

    peer, model = join(run_of(half_frozen())), half_frozen()
    optimizer = peer.optimizer(model)
    take_batch(peer, model, optimizer)
    model[0].requires_grad_(True)
    with pytest.raises(swarmpulse.ConfigError, match=r"0\.weight and 1 more would never be trained.* in params="):
        take_batch(peer, model, optimizer)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["2"]))
    with pytest.raises(swarmpulse.ConfigError, match=r"lora_A.* never be trained, and 2\.weight and 1 more would move"):
        take_batch(peer, adapted, optimizer)
    assert peer.train_state.samples_total == 8


def test_a_layer_that_was_handed_over_frozen_rests_until_it_is_unfrozen(run_of, join):
    peer, model = join(run_of(layers())), layers()
    model[0].requires_grad_(False)
    optimizer = peer.optimizer(model, params=model.parameters())
    moved = []
    for is_frozen in True, False:
        model[0].requires_grad_(not is_frozen)
        before, goal = model[0].weight.detach().clone(), optimizer.local_epoch + 10
        wait_until(lambda goal=goal: take_batch(peer, model, optimizer) and optimizer.local_epoch >= goal)
        moved.append((model[0].weight - before).abs().mean().item())
    assert moved[0] < moved[1] / 5  # with a gradient of zero it still decays


@pytest.mark.floors
def test_trainer_gives_the_swarm_the_sequences_of_padding_free_batches(run_of, join, tmp_path):
    config = transformers.GPT2Config(vocab_size=16, n_layer=1, n_embd=8, n_head=1, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    peer = join(run_of(model))
    optimizer = peer.optimizer(model)
    settings = {"max_steps": 8, "per_device_train_batch_size": 8, "save_strategy": "no", "use_cpu": True}
    transformers.Trainer(
        model,
        transformers.TrainingArguments(tmp_path / "out", report_to=[], disable_tqdm=True, **settings),
        transformers.DataCollatorWithFlattening(),
        [{"input_ids": [1, 2, 3, 4][: 2 + number % 3]} for number in range(64)],
        callbacks=[swarmpulse.TransformersCallback(peer)],
        optimizers=(optimizer, None),
    ).train()
    assert (peer.train_state.samples_total, peer.shared_model.driver.seen_batch_size) == (64, 8)


@pytest.mark.floors
def test_the_built_in_trainer_names_the_transformers_that_it_needs(coordinate, monkeypatch):
    if not transformers.__version__.startswith("4."):
        monkeypatch.setattr("swarmpulse.peers.training.models.versions.version", lambda name: "4.57.0")
    with pytest.raises(swarmpulse.ConfigError, match=r"takes transformers 5, and this environment has 4\.57"):
        coordinate(task={"sync": {"method": "sparse"}})
    with pytest.raises(swarmpulse.ConfigError, match="takes transformers 5"):
        volunteer(TrainerOptions(initial_peers=coordinate("other").addresses))


def test_training_a_copy_of_the_model_is_said(run_of, join, log):
    peer, model = join(run_of(layers())), layers()
    optimizer = peer.optimizer(model)
    for _ in range(8):
        take_batch(peer, copy.deepcopy(model), optimizer)
    assert len(lines_with(log, "No gradient has reached the model")) == 1


@pytest.mark.slow
def test_two_peers_in_one_process_average_and_a_failed_round_uses_the_own_gradients(coordinate, join):
    coordinator = coordinate(task=TASK)
    pairs = [(join(coordinator), layers()) for _ in range(2)]
    optimizers = [peer.optimizer(model) for peer, model in pairs]

    def train_until_grouped(number):
        wait_until(lambda: take_batch(*pairs[number], optimizers[number]) and optimizers[number].group_size == 2)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train_until_grouped, range(2)))
    (peer, model), optimizer, gradients = pairs[0], optimizers[0], []
    optimizer.opt.register_step_pre_hook(
        lambda inner, *_: gradients.append(inner.param_groups[0]["params"][0].grad.norm())
    )
    wait_until(lambda: take_batch(peer, model, optimizer) and optimizer.failing)  # the other no longer comes
    assert gradients[-1] > 0


def test_a_cap_under_which_all_reduce_would_fail_for_all_is_refused(coordinate, join):
    peer = join(coordinate(task=TASK), max_upload=0.5)
    with pytest.raises(swarmpulse.ConfigError, match=r"--max_upload 0\.5, .* Allow 3\.3 Mbit/s or more"):
        peer.optimizer(torch.nn.Linear(500, 500))
