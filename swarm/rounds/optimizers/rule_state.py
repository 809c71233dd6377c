"""The coordinator's optimizer state, as a checkpoint keeps it."""

from pathlib import Path

import safetensors
from safetensors.torch import save_file

from swarmpulse.swarm.rounds.chain.tensors import digest_of_values
from swarmpulse.swarm.rounds.optimizers.step_rule import StepRule
from swarmpulse.swarm.runtime.errors import ConfigError, gist
from swarmpulse.swarm.runtime.files import refuse_newer

FORMAT = 1


def save_rule_state(rule: StepRule, model: str, path: Path) -> None:
    """Save the optimizer's state, unless it is unused or mid-step. `model` is the digest of the chain's `ModelInfo`."""
    if rule.steps_taken and rule.published is not None and rule.change is None:
        tensors = rule.state
        facts = {"version": FORMAT, "model": model, "steps_taken": rule.steps_taken, "published": rule.published}
        facts["digest"] = digest_of_values(tensors.values())
        save_file(tensors, path, metadata={name: str(value) for name, value in facts.items()})


def load_rule_state(rule: StepRule, model: str, path: Path) -> bool:
    """Load saved state into `rule`; False if it is another model's. On `ConfigError`, `rule` is unchanged."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            facts = file.metadata()
            refuse_newer(path, int(facts["version"]), FORMAT)
            if facts["model"] != model:
                return False
            saved = [file.get_tensor(name) for name in rule.state]
            steps_taken, published = int(facts["steps_taken"]), facts["published"]
            fits = [each.shape for each in saved] == [each.shape for each in rule.state.values()]
            if digest_of_values(saved) != facts["digest"] or not fits:
                raise ValueError("its values are not those that were saved")
    except ConfigError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"{path} is damaged: {gist(error)}.") from None
    for tensor, values in zip(rule.state.values(), saved, strict=True):
        tensor.copy_(values)
    rule.steps_taken, rule.published = steps_taken, published
    return True
