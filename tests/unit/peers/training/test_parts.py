"""The trainer's loss, memory, schedule and checkpoints."""

from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from support import make_spec, peer_id
from swarmpulse import ConfigError
from swarmpulse.peers.coordinator.startup.task_start import require_an_end
from swarmpulse.peers.doctor import examine
from swarmpulse.peers.training import memory
from swarmpulse.peers.training.checkpoint import Checkpoints
from swarmpulse.peers.training.device import cap_gpu_memory, choose_device
from swarmpulse.peers.training.memory import device_memory
from swarmpulse.peers.training.micro_batch import MicroBatch
from swarmpulse.peers.training.models.blueprint import Blueprint
from swarmpulse.peers.training.models.end_of_turn import unreachable_end
from swarmpulse.peers.training.needs import require_room, volunteer_needs
from swarmpulse.peers.training.objectives.sft import NextToken
from swarmpulse.peers.training.objectives.token_rows import PADDING
from swarmpulse.peers.training.options import TrainerOptions
from swarmpulse.peers.volunteer.volunteering import volunteer
from swarmpulse.schemas.task import TINY_GPT, OptimizerChoice, Task
from swarmpulse.swarm.control.schedule import learning_rate_factor
from swarmpulse.swarm.protocol.fingerprint import fingerprint

TASK = Task(sequence_length=16)
BLUEPRINT = Blueprint(TASK)
TOKENIZER = BLUEPRINT.tokenizer
new_model = BLUEPRINT.base
CPU = torch.device("cpu")


def test_peers_start_from_the_same_weights():
    assert fingerprint(new_model().parameters()) == fingerprint(new_model().parameters())


@pytest.mark.parametrize("target", ["wte", "lm_head"])
def test_adapters_on_tied_layers_are_refused_because_a_merge_would_change_both(target):
    def blueprint(**config):
        model = {"config": TINY_GPT | config, "lora": {"target_modules": [target]}}
        return Blueprint(Task.model_validate({"model": model, "sync": {"method": "sparse"}}))

    assert blueprint(tie_word_embeddings=False).trainable_parameters
    with pytest.raises(ConfigError, match=f"{target} shares its weights.*Name only other layers"):
        blueprint()


def test_a_model_for_data_that_its_coordinator_never_reads_keeps_the_template_of_its_peers():
    assert "chat_template.jinja" in Blueprint(Task.model_validate({"data": {"source": "files"}})).files()
    assert "chat_template.jinja" not in Blueprint(TASK).files()


def test_the_byte_tokenizer_gives_one_token_a_byte_in_any_script():
    tokens = TOKENIZER("Zoë 学").input_ids
    assert (len(tokens), TOKENIZER.decode(tokens)) == (8, "Zoë 学")


def test_the_loss_is_on_the_learnt_tokens_whatever_the_batch_and_its_padding():
    model, tokens = new_model().eval(), torch.tensor([[5, 6, 7, 8]])
    text, chat = [1, 2, 3, 4, 5, 6], [~5, ~6, 7, 8, PADDING, PADDING]
    alone = [NextToken(Task()).loss(model, np.array([row], np.int32), CPU).item() for row in (text, chat)]
    assert alone[1] == pytest.approx(model(tokens, labels=torch.tensor([[-100, -100, 7, 8]])).loss.item())
    assert NextToken(Task()).loss(model, np.array([text, chat], np.int32), CPU).item() == pytest.approx(sum(alone) / 2)


def test_a_mixture_of_experts_gets_transformers_balancing_gradient_whatever_the_batch_and_its_padding():
    config = {"model_type": "mixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1, "router_aux_loss_coef": 0.5}
    model = Blueprint(Task.model_validate({"model": {"config": config}, "sequence_length": 16})).base()
    router = model.model.layers[0].mlp.gate.weight
    rows = [[1, 2, 3, 4, 5, 6], [7, 8, 9]]
    theirs = [model(torch.tensor([row]), labels=torch.tensor([row]), output_router_logits=True) for row in rows]
    ours = NextToken(Task()).loss(model, np.array([rows[0], rows[1] + [PADDING] * 3], np.int32), CPU)
    assert ours.item() == pytest.approx(sum(each.loss.item() - 0.5 * each.aux_loss.item() for each in theirs) / 2)
    (expected,) = torch.autograd.grad(sum(each.loss for each in theirs) / 2, router)
    assert torch.allclose(torch.autograd.grad(ours, router)[0], expected, atol=1e-6) and expected.abs().max() > 1e-3


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt2", "n_positions": 32},
        {"model_type": "llama", "max_position_embeddings": 32},
        {"model_type": "mpt", "max_seq_len": 32},
        {"model_type": "whisper", "max_target_positions": 32},
        {"model_type": "rwkv", "context_length": 32},
    ],
)
def test_a_sequence_length_beyond_the_models_is_refused(config):
    with pytest.raises(ConfigError, match="is 33, but the model takes 32 at most"):
        Blueprint(Task.model_validate({"model": {"config": config}, "sequence_length": 33}))


@pytest.mark.parametrize(
    ("row", "lora", "refused"), [("own", {}, False), ("zero", {}, True), ("copy", {}, True), ("copy", None, False)]
)
def test_adapters_on_a_base_that_cannot_tell_its_end_of_turn_from_other_tokens_are_refused(row, lora, refused):
    task = Task.model_validate({"model": {"config": TINY_GPT, "lora": lora}, "data": {"source": "files"}})
    base = (blueprint := Blueprint(task)).base()
    rows = base.lm_head.weight.data
    rows[256] = {"own": rows[256], "zero": 0, "copy": rows[9]}[row]
    blueprint.unreachable_end = unreachable_end(blueprint, base)
    require_an_end(blueprint, has_chats=False)
    with pytest.raises(ConfigError, match="would never stop") if refused else nullcontext():
        require_an_end(blueprint, has_chats=True)


def test_a_model_that_does_not_shift_its_labels_still_has_to_predict():
    config = {"model_type": "bart", "d_model": 16, "decoder_layers": 1, "decoder_ffn_dim": 16}
    model = Blueprint(Task.model_validate({"model": {"config": config}, "sequence_length": 16})).base()
    optimizer, rng = torch.optim.Adam(model.parameters(), 0.03), np.random.default_rng(0)
    for _ in range(60):
        optimizer.zero_grad()
        (loss := NextToken(Task()).loss(model, rng.integers(8, size=(16, 16), dtype=np.int32), CPU)).backward()
        optimizer.step()
    assert loss.item() == pytest.approx(np.log(8), rel=0.1)


@pytest.mark.parametrize(
    ("given", "room", "seconds", "size"),
    [(None, 10**6, 0.1, 64), (None, 1400, 0.1, 8), (None, 10**6, 3, 1), (3, 10**6, 0.1, 3)],
)
def test_the_micro_batch_grows_while_it_fits_and_is_quick(given, room, seconds, size):
    batch = MicroBatch(given, 256, memory.Footprint(weights=100, layer=9, layer_input=1, layers=10, logits=10), room)
    for _ in range(20):
        batch.note_batch(batch.size, seconds, 256)
    assert (batch.size, batch.checkpointing) == (size, False)


def test_checkpointing_comes_when_one_sequence_does_not_fit():
    used = memory.Footprint(weights=100, layer=9, layer_input=1, layers=10, logits=10)
    assert MicroBatch(None, 256, used, 200).checkpointing
    batch = MicroBatch(2, 256, used, 10**6)
    assert [(batch.shrink(), batch.checkpointing) for _ in range(3)] == [(True, False), (True, True), (False, True)]


@pytest.mark.parametrize(
    ("listed", "file"), [("0::/job/task", "job/memory.max"), ("4:memory:/docker/abc", "memory/memory.limit_in_bytes")]
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, listed, file):
    for name, content in ("own", listed), (file, "300000000\n"), ("job/task/memory.max", "max\n"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    with pytest.raises(ConfigError, match=r"this machine allows 0\.3 GiB"):
        require_room(volunteer_needs(BLUEPRINT, CPU, torch.float32), CPU, tmp_path)


@pytest.mark.parametrize(
    ("schedule", "factors"), [("constant", [1, 1, 1]), ("linear", [0.75, 0.1, 0.1]), ("cosine", [0.854, 0.1, 0.1])]
)
def test_schedules(schedule, factors):
    choice = OptimizerChoice(schedule=schedule, warmup_steps=2, total_steps=10)
    found = [learning_rate_factor(choice, step) for step in (0, 1, 4, 10, 99)]
    assert found == pytest.approx([0.5, 1, *factors], abs=0.001)


@pytest.mark.parametrize(("cuda", "mps", "chosen"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")])
def test_the_best_device_is_chosen(monkeypatch, cuda, mps, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.mps, "is_available", lambda: mps)
    fake_gpu(monkeypatch, (8, 6), ["sm_80"])
    assert choose_device(None).type == chosen


def fake_gpu(monkeypatch, capability, builds):
    ones = torch.ones
    monkeypatch.setattr(torch, "ones", lambda size, device: ones(size))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: builds)


@pytest.mark.parametrize(
    ("capability", "builds", "problem"),
    [
        ((6, 1), ["sm_75", "sm_80", "compute_120"], "6.1, is too old"),
        ((7, 0), ["sm_75"], "too old"),
        ((12, 0), ["sm_80", "sm_90a"], "too new"),
        ((8, 9), ["sm_75", "sm_86"], None),
        ((12, 0), ["sm_90", "compute_90"], None),
        ((9, 0), ["gfx90a"], None),
    ],
)
def test_a_gpu_without_kernels_is_found_by_doctor_and_before_joining(monkeypatch, capability, builds, problem):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    fake_gpu(monkeypatch, capability, builds)
    if problem is None:
        assert choose_device(None).type == "cuda"
        return
    (finding,) = (each for each in examine({}) if each.topic == "device")
    assert (finding.verdict, problem in finding.text, "--device cpu" in finding.text) == ("FAIL", True, True)
    with pytest.raises(ConfigError, match=problem):
        volunteer(TrainerOptions(initial_peers=f"/ip4/127.0.0.1/tcp/1/p2p/{peer_id(1)}"))


def test_a_gpu_that_cannot_compute_is_found_too(monkeypatch):
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("no kernel image is available")))
    with pytest.raises(ConfigError, match="The device mps cannot be used: no kernel image"):
        choose_device(None)


def test_a_cap_on_gpu_memory_reaches_pytorch_and_the_micro_batch(monkeypatch):
    fraction = Mock()
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: Mock(total_memory=8 * 10**9))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", fraction)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (7 * 10**9, 8 * 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    given = {"initial_peers": f"/ip4/127.0.0.1/tcp/1/p2p/{peer_id(1)}", "max_gpu_memory": "2GB"}
    cap, gpu = TrainerOptions.parse(given).max_gpu_memory, torch.device("cuda", 1)
    cap_gpu_memory(gpu, cap)
    fraction.assert_called_once_with(0.25, 1)
    assert (device_memory(gpu, cap), device_memory(gpu, 10**12)) == (2 * 10**9, 7 * 10**9)
    with pytest.raises(ConfigError, match="like 4GB"):
        TrainerOptions.parse(given | {"max_gpu_memory": "4"})


def test_a_failed_save_keeps_the_last_checkpoint_and_a_damaged_one_is_named(tmp_path):
    checkpoints, model = Checkpoints(tmp_path, make_spec()), new_model()
    assert checkpoints.load() is None
    checkpoints.save(model, BLUEPRINT.files(), {"state": {"local_epoch": 1}}, step=1)
    with pytest.raises(Exception, match="pickle"):
        checkpoints.save(model, BLUEPRINT.files(), {"state": lambda: None}, step=2)
    loaded, state = checkpoints.load()
    assert (fingerprint(loaded.parameters()), state) == (fingerprint(model.parameters()), {"state": {"local_epoch": 1}})
    assert len(list(checkpoints.folder.iterdir())) == 2
    (checkpoints.latest / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ConfigError, match="latest is damaged and was left as it is"):
        checkpoints.load()
