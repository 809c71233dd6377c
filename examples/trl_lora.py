"""trl's SFTTrainer with LoRA adapters in a swarm. It needs `pip install trl`. Start its coordinator, then the peers:

python examples/trl_lora.py --coordinate
python examples/trl_lora.py --initial_peers ADDR
"""

import argparse
from pathlib import Path

import datasets
import peft
import transformers
import trl

import swarmpulse

parser = argparse.ArgumentParser()
role = parser.add_mutually_exclusive_group(required=True)
role.add_argument("--coordinate", action="store_true")
role.add_argument("--initial_peers", nargs="+")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--max_steps", type=int, default=60, help="with --coordinate")
parser.add_argument("--host_maddrs", nargs="+")
parser.add_argument("--output_dir", default="output")
args = parser.parse_args()

# The adapters go in first: the swarm shares what is trainable now. SFTTrainer(peft_config=...) would come too late.
base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))

if args.coordinate:
    task = {"target_batch_size": 8, "optimizer": {"learning_rate": 0.001}}
    options = {"max_steps": args.max_steps, "host_maddrs": args.host_maddrs, "report_period": 2, "refresh_period": 1}
    with swarmpulse.coordinate("trl-lora", model=model, task=task, **options) as coordinator:
        coordinator.wait()
    raise SystemExit(coordinator.exit_code)

chats = datasets.Dataset.from_json(str(Path(__file__).with_name("chats") / "*.jsonl"))

with swarmpulse.join(args.initial_peers, host_maddrs=args.host_maddrs) as peer:
    # max_steps counts this peer's own batches, so it is set high: the coordinator ends the run.
    settings = trl.SFTConfig(
        args.output_dir, max_steps=10**7, per_device_train_batch_size=4, data_seed=peer.seed, bf16=False, report_to=[]
    )
    trainer = trl.SFTTrainer(
        model,
        settings,
        train_dataset=chats,
        callbacks=[swarmpulse.TransformersCallback(peer)],
        optimizers=(peer.optimizer(model), None),
    )
    trainer.train()
raise SystemExit(peer.exit_code)
