"""One small regression, trained by a plain loop, by Trainer or by Lightning. As a script it takes a JSON object."""

import json
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import torch

import swarmpulse
from swarmpulse.peers.loop import sensors
from swarmpulse.swarm.protocol.fingerprint import fingerprint
from swarmpulse.swarm.runtime.rank import rank

STYLES = ["plain", "trainer", "lightning"]
POINTS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))


class Regression(torch.nn.Module):
    """`on_batch(model, loss)` sees each training batch, and may return another loss."""

    def __init__(self, on_batch=None, frozen=None):
        super().__init__()
        self.linear, self.on_batch, self.batches = torch.nn.Linear(4, 1), on_batch, 0
        torch.nn.init.zeros_(self.linear.weight)
        torch.nn.init.zeros_(self.linear.bias)
        if frozen is not None:
            self.frozen = torch.nn.Parameter(torch.tensor(frozen), requires_grad=False)

    def forward(self, points, return_loss=True):
        loss = (self.linear(points) - points.sum(dim=1, keepdim=True)).square().mean()
        if self.training:
            self.batches += 1
            changed = self.on_batch(self, loss) if self.on_batch else None
            loss = changed if isinstance(changed, torch.Tensor) else loss
        return {"loss": loss}


def sgd(params):
    return torch.optim.SGD(params, lr=0.05)


def fit(style, model, folder, *, peer=None, guards=(), averaging=False, steps=10**6, batch=8, **options):
    """Returns the framework's trainer. The options are `accumulate`, `evaluate_every`, `save_every` and `resume`."""
    make_optimizer = (lambda: peer.optimizer(model, sgd)) if averaging else lambda: sgd(model.parameters())
    run = {"plain": _plain, "trainer": _trainer, "lightning": _lightning}[style]
    return run(model, Path(folder), peer, list(guards), make_optimizer, steps, batch, **options)


def checkpoints(folder):
    """The weights of each checkpoint in a folder, in any of the three styles' formats."""
    from safetensors.torch import load_file

    folder = Path(folder)
    found = [load_file(path) for path in sorted(folder.glob("checkpoint-*/model.safetensors"))]
    found += [torch.load(path, weights_only=False)["state_dict"] for path in sorted(folder.rglob("*.ckpt"))]
    found += [torch.load(path)["model"] for path in folder.glob("plain.pt")]
    return [next(value for name, value in state.items() if name.endswith("weight")) for state in found]


def _plain(model, folder, peer, guards, make_optimizer, steps, batch, resume=False, save_every=None):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimizer = make_optimizer()
    if resume:
        saved = torch.load(folder / "plain.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    def save():
        if rank() == 0 and all(each.should_save for each in filter(None, [peer, *guards])):
            folder.mkdir(exist_ok=True)
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "plain.pt")

    with ExitStack() as stack:
        for guard in guards:
            stack.enter_context(guard)
        for step in range(1, steps + 1):
            loss = wrapped(POINTS[torch.randint(len(POINTS), [batch])])["loss"]
            loss.backward()
            optimizer.step(batch_size=batch) if hasattr(optimizer, "local_epoch") else optimizer.step()
            optimizer.zero_grad()
            if peer:
                peer.report(step=getattr(optimizer, "local_epoch", step), loss=loss, samples=batch)
            nan_guard = swarmpulse.TerminateOnNaNCallback if guards else ()
            if any(each.should_stop(*[loss] * isinstance(each, nan_guard)) for each in filter(None, [*guards, peer])):
                break
            if save_every and step % save_every == 0:
                save()
        save()


def _trainer(model, folder, peer, guards, make_optimizer, steps, batch, accumulate=1, resume=False, **every):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accumulate,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        eval_strategy="steps" if "evaluate_every" in every else "no",
        eval_steps=every.get("evaluate_every"),
        save_strategy="steps" if "save_every" in every else "no",
        save_steps=every.get("save_every", 500),
        save_total_limit=1,
        use_cpu=True,
        disable_tqdm=True,
    )
    rows = [{"points": point} for point in POINTS]
    callbacks = [*guards, *([swarmpulse.TransformersCallback(peer)] if peer else [])]
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=rows,
        eval_dataset=rows,
        callbacks=callbacks,
        optimizers=(make_optimizer(), None),
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def _lightning(model, folder, peer, guards, make_optimizer, steps, batch, accumulate=1, resume=False, **every):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, points, _):
            return self.model(points)

        def validation_step(self, points, _):
            self.log("val_loss", self.model(points)["loss"])

        def configure_optimizers(self):
            return make_optimizer()

    callbacks = [*guards, *([swarmpulse.LightningCallback(peer)] if peer else [])]
    if "save_every" in every:
        callbacks.append(lightning.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=every["save_every"]))
    trainer = lightning.Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        devices=every.get("devices") or int(os.environ.get("WORLD_SIZE", 1)),
        max_steps=steps,
        min_epochs=10**6 if steps == 10**6 else None,
        accumulate_grad_batches=accumulate,
        val_check_interval=every.get("evaluate_every", 1) * accumulate,
        limit_val_batches=None if "evaluate_every" in every else 0,
        callbacks=callbacks,
        enable_checkpointing="save_every" in every,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    loader = torch.utils.data.DataLoader(POINTS, batch_size=batch)
    trainer.fit(Module(), loader, loader, ckpt_path=folder / "swarmpulse.ckpt" if resume else None)
    return trainer


def main(style, folder, join=None, fault=None, limit=None, frozen=None, **options):
    def on_batch(model, loss):
        time.sleep(0.02)
        if rank() == 1 and fault == "battery":
            sensors.on_battery = lambda: True
        elif rank() == 1 and model.batches == 5 and fault:
            return loss * float("nan") if fault == "nan" else os.kill(os.getpid(), fault)
        return None

    model = Regression(on_batch, frozen)
    with ExitStack() as stack:
        peer = join and stack.enter_context(swarmpulse.join(host_maddrs="/ip4/127.0.0.1/tcp/0", **join))
        guards = [swarmpulse.TimeoutTerminateCallback(limit, 0, exit=False)] if limit else []
        fit(style, model, folder, peer=peer, guards=guards, **options)
        ender = peer or guards[0]
        step = peer.shared_model.optimizer.local_epoch if peer and peer.shared_model else None
        result = {"batches": model.batches, "step": step, "weights": fingerprint(model.parameters())}
        Path(f"{folder}-{rank()}.json").write_text(json.dumps(result | {"code": ender.exit_code}))
    raise SystemExit(ender.exit_code)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
