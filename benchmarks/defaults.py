"""What a model learns when `init`, `coordinator`, `peer` and `publish` run with no training setting changed.

python benchmarks/defaults.py {guide,base,places}
"""

import argparse
import itertools
import json
import random
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fine_tuning import CHATS, SMOL, Command, answer, start_coordinator
from measuring import check, run_command

Questions = list[dict[str, str]]

COLOURS = ["red", "green", "blue", "black", "white"]
THINGS = ["kettle", "ladder", "lantern", "bucket", "hammer", "blanket", "compass", "basket", "radio", "umbrella"]
PLACES = ["attic", "cellar", "garage", "kitchen", "hallway", "office", "pantry", "workshop", "porch", "library"]
WORDINGS = [
    "Where can I find the {}?",
    "Where do we keep the {}?",
    "I need the {}. Where is it?",
    "Have you seen the {}?",
    "Tell me where the {} is kept.",
    "Which room has the {}?",
]
UNSEEN_WORDING = "I am new here, and cannot see the {} anywhere."


def guide_data(folder: Path) -> tuple[Path, Questions]:
    return CHATS, json.loads((CHATS.parent / "questions.json").read_text())


def places_data(folder: Path) -> tuple[Path, Questions]:
    """Fifty things in places that are drawn at random, so that no model can know them beforehand."""
    rng = random.Random(0)
    places = {f"{colour} {thing}": rng.choice(PLACES) for colour, thing in itertools.product(COLOURS, THINGS)}
    with (path := folder / "places.jsonl").open("w") as file:
        for (thing, place), wording in itertools.product(places.items(), WORDINGS):
            asked = {"role": "user", "content": wording.format(thing)}
            told = {"role": "assistant", "content": f"The {thing} is in the {place}."}
            print(json.dumps({"messages": [asked, told]}), file=file)
    return path, [{"question": UNSEEN_WORDING.format(thing), "answer": place} for thing, place in places.items()]


CASES = {
    "guide": (SMOL, guide_data, 1),
    "base": ("HuggingFaceTB/SmolLM2-135M", guide_data, 2),
    "places": (SMOL, places_data, 1),
}


def train(folder: Path, peers: int) -> None:
    with ExitStack() as stack:
        coordinator = start_coordinator(stack, folder)
        line = coordinator.line_with("swarmpulse peer --", 600).split()[1:]
        commands = [coordinator]
        for number in range(peers):
            (home := folder / f"peer-{number}").mkdir()
            commands.append(Command(stack, home, *line, "--state_dir", "state", "--client_mode"))
        check(all(each.process.wait(3600) == 0 for each in commands), "the run failed")


def right_answers(model: Path, questions: Questions) -> int:
    from transformers import pipeline

    chat = pipeline("text-generation", str(model))
    replies = (chat([{"role": "user", "content": row["question"]}], do_sample=False) for row in questions)
    texts = [reply[0]["generated_text"][-1]["content"] for reply in replies]
    return sum(row["answer"] in text for row, text in zip(questions, texts, strict=True))


def measure(folder: Path, case: str) -> dict[str, Any]:
    model, make_data, peers = CASES[case]
    data, questions = make_data(folder)
    run_command(folder, "init", "--model", model, "--data", str(data))
    train(folder, peers)
    run_command(folder, "publish", "--state_dir", "run", "--output", "model")
    return {
        "config": (folder / "run.toml").read_text(),
        "steps": answer(folder, "status", "--state_dir", "run")["model_step"],
        "right": right_answers(folder / "model", questions),
        "questions": len(questions),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(measure(Path(temporary), parser.parse_args().case)))
