"""transformers.Trainer in a swarm. Start its coordinator, then a peer on each machine, alone or under torchrun:

python examples/transformers_trainer.py --coordinate
python examples/transformers_trainer.py --initial_peers ADDR
"""

import argparse
from pydoc_data.topics import topics

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import swarmpulse

parser = argparse.ArgumentParser()
role = parser.add_mutually_exclusive_group(required=True)
role.add_argument("--coordinate", action="store_true")
role.add_argument("--initial_peers", nargs="+")
parser.add_argument("--max_steps", type=int, default=200, help="with --coordinate")
parser.add_argument("--host_maddrs", nargs="+")
parser.add_argument("--output_dir", default="output")
args = parser.parse_args()

swarmpulse.setup_logging()
text = torch.tensor(list("".join(topics.values()).encode()))
dataset = [{"input_ids": row, "labels": row} for row in text.unfold(0, 32, 32)]
config = transformers.GPT2Config(vocab_size=256, n_layer=1, n_embd=32, n_head=2, bos_token_id=0, eos_token_id=0)
model = transformers.GPT2LMHeadModel(config)

if args.coordinate:
    task = {"target_batch_size": 256, "optimizer": {"learning_rate": 0.003}}
    options = {"max_steps": args.max_steps, "host_maddrs": args.host_maddrs, "report_period": 2, "refresh_period": 1}
    with swarmpulse.coordinate("transformers-trainer", model=model, task=task, **options) as coordinator:
        coordinator.wait()
    raise SystemExit(coordinator.exit_code)

with swarmpulse.join(args.initial_peers, host_maddrs=args.host_maddrs) as peer:
    trainer = transformers.Trainer(
        model,
        # max_steps counts this peer's own batches, so it is set high: the coordinator ends the run.
        transformers.TrainingArguments(
            args.output_dir, max_steps=10**7, per_device_train_batch_size=32, save_total_limit=1, data_seed=peer.seed
        ),
        train_dataset=dataset,
        callbacks=[swarmpulse.TransformersCallback(peer)],
        optimizers=(peer.optimizer(model), None),  # leave this out to report and obey without averaging
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output_dir))
raise SystemExit(peer.exit_code)
