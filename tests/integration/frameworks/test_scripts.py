"""An engineer's script on a run's default settings: its work counts, and its own choices hold."""

import copy

import datasets
import peft
import pytest
import torch
import transformers
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import swarmpulse
from support import METHODS, ROOT, lines_with, wait_until
from support.sparse import Net, kept, same_bits
from swarmpulse.peers.training.models.blueprint import Blueprint
from swarmpulse.schemas.task import SETTINGS, Task
from swarmpulse.swarm.control.orders import Halt

TIMING = {"timing": {"matchmaking_time": 1, "averaging_timeout": 5}}
QUIET = {"report_to": [], "save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "bf16": False}
FIRST_STEP = pytest.approx(0.88, abs=0.15)  # of its rate: 1 for Adam, or 0.74 after hivemind's empty step
ROWS = [{"input_ids": row, "labels": row} for row in torch.arange(8000).remainder(61).view(1000, 8)]


def language_model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=260, n_layer=1, n_embd=16, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def with_adapters():
    return peft.get_peft_model(language_model(), peft.LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True))


@pytest.fixture(params=METHODS)
def run_of(request, coordinate):
    return lambda model, **options: coordinate(model=model if request.param == "sparse" else None, **options)


def train(peer, model, folder, **settings):
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=100, **QUIET | settings)
    callbacks = [swarmpulse.TransformersCallback(peer)]
    optimizers = peer.optimizer(model), None
    transformers.Trainer(model, arguments, train_dataset=ROWS, callbacks=callbacks, optimizers=optimizers).train()


def largest_change(model):
    pairs = zip(model.parameters(), language_model().parameters(), strict=True)
    return max(float((new - old).detach().abs().max()) for new, old in pairs)


def test_fewer_samples_than_a_step_make_a_last_one_at_the_scripts_own_rate(run_of, join, tmp_path, log):
    coordinator, model = run_of(language_model()), language_model()
    with join(coordinator) as peer:
        train(peer, model, tmp_path, num_train_epochs=3, learning_rate=2e-5)
        assert largest_change(model) / 2e-5 == FIRST_STEP
    assert peer.exit_code == 0 and lines_with(log, "All 3,000 samples have made a single step. A step takes 4,096")
    status = wait_until(lambda: (found := coordinator.status()).active_peers == 0 and found)
    assert (status.model_step, status.samples_pending, status.samples_dropped) == (1, 0, {})
    wait_until(lambda: list(coordinator.state_dir.glob("checkpoints/step-1-*")))
    assert torch.equal(kept(coordinator.state_dir, "latest")["transformer.wpe.weight"], model.transformer.wpe.weight)


def test_the_organisers_rate_wins_and_the_conflict_names_both(run_of, join, tmp_path, log):
    coordinator, model = run_of(language_model(), task={"optimizer": {"learning_rate": 0.003}}), language_model()
    with join(coordinator) as peer:
        train(peer, model, tmp_path, num_train_epochs=1, learning_rate=2e-5)
    assert largest_change(model) / 0.003 == FIRST_STEP
    assert len(lines_with(log, "This script's learning_rate is 2e-05, but the run trains with 0.003")) == 1


def test_the_first_scripts_rate_holds_for_later_ones_until_it_is_tuned(sparse_run, join, log):
    def take_a_batch(rate):
        with join(coordinator) as peer:
            optimizer = peer.optimizer(model := Net(), lambda params: torch.optim.AdamW(params, rate))
            model(torch.randn(8, 4)).backward()
            optimizer.step(batch_size=8)
            return peer

    with sparse_run(task=None) as coordinator:
        take_a_batch(2e-5)
    coordinator = sparse_run(task=None)
    assert take_a_batch(0.1).spec.optimizer.learning_rate == 2e-5
    assert lines_with(log, "learning_rate is 0.1, but the run trains with 2e-05")
    coordinator.tune(learning_rate=0.001)
    assert coordinator._context.spec.optimizer.learning_rate == 0.001


def test_a_loop_whose_work_went_into_no_step_fails_and_says_what_to_change(coordinate, join, log):
    coordinator = coordinate(task=TIMING)
    peers = [join(coordinator) for _ in range(2)]
    models = [torch.nn.Linear(4, 1) for _ in peers]
    optimizers = [peer.optimizer(model) for peer, model in zip(peers, models, strict=True)]
    for model, optimizer in zip(models, optimizers, strict=True):
        model(torch.ones(4)).sum().backward()
        optimizer.step(batch_size=8)
    wait_until(lambda: optimizers[0].tracker.global_progress.num_peers == 2)
    peers[0].close()
    assert (peers[0].exit_code, peers[0].reason) == (1, "none of its 8 samples went into a step")
    assert lines_with(log, "give the coordinator a smaller task.target_batch_size") and not lines_with(log, "Thank you")
    wait_until(lambda: coordinator.status().samples_dropped == {"left": 8})


def test_a_pause_costs_an_averaging_peer_none_of_its_work(coordinate, trainee):
    coordinator = coordinate(task=TIMING | {"target_batch_size": 10**5})
    peer = trainee(coordinator, client_mode=False)
    for order, state in (
        (coordinator.resume, "training"),
        (coordinator.pause, "paused"),
        (coordinator.resume, "training"),
    ):
        order()
        wait_until(lambda state=state: [each.state for each in coordinator.status().peers] == [state])
        computed = peer.peer.shared_model.driver.account.computed
    wait_until(lambda: peer.optimizer.samples_held > computed + 80)
    assert peer.peer.shared_model.driver.account.work.dropped == {}


def test_norms_biases_and_layers_that_are_still_frozen_do_not_decay(run_of, join):
    def layers():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 4))

    task = {"target_batch_size": 8, "optimizer": {"learning_rate": 0.1, "weight_decay": 1}}
    model = layers()
    model[2].requires_grad_(False)
    with join(coordinator := run_of(layers(), task=task, max_steps=3)) as peer:
        optimizer = peer.optimizer(model, params=model.parameters())
        while not peer.should_stop():
            (1e-15 * model(torch.ones(4))).sum().backward()  # far below Adam's epsilon, so only the decay acts
            optimizer.step(batch_size=8)
            optimizer.zero_grad()
            peer.report(step=optimizer.local_epoch, samples=8)
    if peer.spec.task.coordinator_steps:  # a step is rounded, and the coordinator keeps the rest
        exact = parameters_to_vector(model.parameters()) + coordinator._refresh._keeper._maker.rule.unpublished
        vector_to_parameters(exact.detach(), model.parameters())
    pairs = zip(model.named_parameters(), layers().parameters(), strict=True)
    assert [name for (name, new), old in pairs if not torch.allclose(new, old, atol=1e-5)] == ["0.weight"]


def test_peers_with_one_script_see_other_batches_and_hear_what_is_not_kept(coordinate, join, tmp_path, log):
    coordinator, seen = coordinate(), []
    for _ in range(2):
        model = language_model()
        model.transformer.wte.register_forward_hook(lambda module, given, output: seen.append(given[0]))
        with join(coordinator, state_dir=tmp_path / str(len(seen))) as peer:
            train(peer, model, tmp_path, max_steps=1, warmup_steps=7)
    assert len(seen) == 2 and not torch.equal(*seen)
    assert lines_with(log, "This script sets warmup_steps=7, which has no effect") and lines_with(log, "data_seed")


def test_parameter_groups_hold_from_the_coordinator_and_a_peers_others_are_refused(sparse_run, join, trainee):
    def groups(model, rate):
        rest = [each for each in model.parameters() if each.requires_grad and each is not model.out.weight]
        return [{"params": rest}, {"params": model.out.weight, "lr": rate}]

    coordinator = sparse_run(model=(start := Net()), params=groups(start, 0.0), max_steps=3)
    with join(coordinator) as peer, pytest.raises(swarmpulse.ConfigError, match=r"lr 0\.5, and the run gives it 0\."):
        peer.optimizer(model := Net(), params=groups(model, 0.5))
    with join(coordinator) as peer:
        peer.optimizer(model := Net(), params=groups(model, 0.0))
    assert trainee(coordinator).wait() and coordinator.wait(60)
    final = kept(coordinator.state_dir)
    assert torch.equal(final["out.weight"], start.out.weight) and not torch.equal(final["out.bias"], start.out.bias)


def trl_trainer(kind, peer, model, rows, folder, *, ref_model=None, reward_funcs=None, **settings):
    import trl  # which the environment of `make test-floors` lacks

    config = getattr(trl, f"{kind}Config")(folder, **QUIET | {"gradient_checkpointing": False} | settings)
    optimizers = peer.optimizer(model), None
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer(folder),
        callbacks=[swarmpulse.TransformersCallback(peer)],
        optimizers=optimizers,
        **({"reward_funcs": reward_funcs} if reward_funcs else {"ref_model": ref_model and ref_model()}),
    )


def tokenizer(folder):
    for name, content in Blueprint(Task()).files().items():
        (folder / name).write_bytes(content)
    found = transformers.AutoTokenizer.from_pretrained(folder)
    found.pad_token = found.eos_token
    return found


PAIRS = [{"prompt": f"q{number}", "chosen": " yes", "rejected": " no"} for number in range(64)]
QUICK = {"target_batch_size": 8, "optimizer": {"learning_rate": 0.02}} | TIMING


def test_a_latecomer_to_a_dpo_run_has_the_first_peers_reference(run_of, join, tmp_path):
    coordinator, references = run_of(with_adapters(), task=QUICK), []
    for _ in range(2):
        with join(coordinator) as peer:
            trainer = trl_trainer("DPO", peer, model := with_adapters(), PAIRS, tmp_path, max_steps=4)
            joined_at = peer.shared_model.optimizer.local_epoch
            trainer.train()
        references.append([each for name, each in model.named_parameters() if ".ref." in name])
        assert peer.exit_code == 0
    assert joined_at > 0 and references[0] and all(map(torch.equal, *references))


@pytest.mark.parametrize("mistake", ["precompute_ref_log_probs", "sync_ref_model", "copy of the swarm's"])
def test_a_reference_that_cannot_be_the_others_is_refused(coordinate, join, tmp_path, mistake):
    coordinator = coordinate(model=language_model(), task=QUICK)
    with join(coordinator) as peer:
        trl_trainer("DPO", peer, language_model(), PAIRS, tmp_path, max_steps=2, ref_model=language_model).train()
    model = language_model()
    settings = {mistake: True} if "_" in mistake else {}
    reference = language_model if settings else lambda: copy.deepcopy(model)
    with pytest.raises(swarmpulse.ConfigError, match=f"{mistake}.*another objective"), join(coordinator) as peer:
        trl_trainer("DPO", peer, model, PAIRS, tmp_path, max_steps=2, ref_model=reference, **settings).train()


def test_grpo_trains_and_counts_its_completions(run_of, join, tmp_path):
    coordinator, model = run_of(language_model(), task=QUICK), language_model()
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_generations": 4}
    settings |= {"max_completion_length": 6, "max_steps": 3, "generation_kwargs": {"min_new_tokens": 6}}
    with join(coordinator) as peer:
        reward = lambda completions, **_: [float(sum(each.encode()) % 7) for each in completions]  # noqa: E731
        trl_trainer("GRPO", peer, model, [{"prompt": "ab"}] * 16, tmp_path, reward_funcs=reward, **settings).train()
    status = wait_until(lambda: (found := coordinator.status()).active_peers == 0 and found)
    assert (status.samples_total, status.tokens_total, status.peers[0].samples_delivered) == (24, 24 * 8, 24)
    assert largest_change(model) > 0.01 and peer.exit_code == 0


@pytest.mark.parametrize("schedule", [{}, {"warmup_steps": 1}])
def test_in_all_reduce_a_latecomer_gets_the_first_scripts_rate(coordinate, join, trainee, schedule):
    coordinator = coordinate(task=TIMING | {"target_batch_size": 8, "optimizer": schedule})
    first = join(coordinator)
    optimizer = first.optimizer(model := Net())
    first.shared_model.sync.propose({"learning_rate": 2e-5})
    while optimizer.local_epoch < 3:
        model(torch.randn(8, 4)).backward()
        optimizer.step(batch_size=8)
    late = trainee(coordinator, client_mode=False)
    assert late.first_step == 3 and late.optimizer.param_groups[0]["lr"] == pytest.approx(2e-5)
    first.close()
    wait_until(lambda: late.step > 5)
    assert late.optimizer.param_groups[0]["lr"] == pytest.approx(2e-5)


def test_the_status_names_the_rates_of_averaging_peers_that_differ(coordinate, trainee):
    coordinator = coordinate(task=TIMING | {"target_batch_size": 10**6})
    for rate in 2e-5, 3e-5:
        trainee(coordinator, client_mode=False).peer.shared_model.sync.propose({"learning_rate": rate})
    wait_until(lambda: any("from 2e-05" in each and "to 3e-05" in each for each in coordinator.status().warnings))


def test_a_scripts_choice_beats_anothers_default(sparse_run, join):
    coordinator = sparse_run(task=None)
    for settings, defaults in ({"learning_rate": 5e-5, "weight_decay": 0}, SETTINGS), ({"learning_rate": 2e-5}, ()):
        with join(coordinator) as peer:
            optimizer = peer.optimizer(model := Net())
            peer.shared_model.sync.propose(settings, defaults)
            model(torch.randn(8, 4)).backward()
            optimizer.step(batch_size=8)
            peer.controller.causes.add(Halt("interrupted", "Ctrl-C"))
    coordinator.stop(now=True)
    assert coordinator.wait(60) and coordinator._context.spec.left_open == {"learning_rate": 2e-5, "weight_decay": 0}


PLAIN_LOOP = """
import sys, torch, swarmpulse
from support.sparse import Net
def train(peer):
    optimizer = peer.optimizer(model := Net())
    for _ in range(int(sys.argv[2])):
        model(torch.randn(8, 4)).backward()
        optimizer.step(batch_size=8)
        optimizer.zero_grad()
        peer.report(step=optimizer.local_epoch, samples=8)
peer = swarmpulse.join(sys.argv[1], host_maddrs="/ip4/127.0.0.1/tcp/0")
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["train(peer)", "with peer: train(peer); sys.exit(peer.exit_code)"])
def test_however_a_plain_loop_ends_its_work_is_kept(run_of, machine, ending):
    coordinator = run_of(Net(), task=TIMING | {"target_batch_size": 32})
    script = machine.python("-c", PLAIN_LOOP + ending, coordinator.addresses[0], 10, PYTHONPATH=str(ROOT / "tests"))
    assert script.wait() == 0 and "Traceback" not in script.err
    status = wait_until(lambda: (found := coordinator.status()).active_peers == 0 and found)
    assert (status.peers[0].samples_delivered, status.samples_dropped) == (80, {})
    wait_until(lambda: list(coordinator.state_dir.glob(f"checkpoints/step-{status.model_step}-*")))


@pytest.mark.parametrize("loads_best", [False, True])
def test_a_plain_loop_that_ends_before_the_first_step_does_not_pass_for_trained(run_of, join, loads_best):
    with join(run_of(Net())) as peer:
        optimizer = peer.optimizer(model := Net())
        model(torch.randn(8, 4)).backward()
        optimizer.step(batch_size=8)
        if loads_best:
            model.load_state_dict(Net(seed=1).state_dict())
    if loads_best:
        assert same_bits(model, Net(seed=1).state_dict())
    else:
        assert peer.exit_code == 1 and "a model that it has saved by now is untrained" in peer.reason
