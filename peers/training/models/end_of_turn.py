"""Whether a model can learn to end its turn."""

import torch
from transformers import PreTrainedModel

from swarmpulse.peers.training.models.blueprint import Blueprint
from swarmpulse.peers.training.models.chat_template import ChatTemplate

_ALIKE = 0.999  # the cosine similarity above which two rows count as equal


@torch.no_grad()
def unreachable_end(blueprint: Blueprint, base: PreTrainedModel) -> str | None:
    """The template's end-of-turn token, if pretraining never saw it and the output layer is frozen.

    Its row in that layer is then zero, or equal to those of other unused tokens, so no adapter can single it out.
    """
    lora, tokenizer, head = blueprint.task.model.lora, blueprint.tokenizer, base.get_output_embeddings()
    if lora is None or "lm_head" in (lora.target_modules or ()) or head is None or not tokenizer.chat_template:
        return None
    token = ChatTemplate(tokenizer).end_of_turn
    number = tokenizer.backend_tokenizer.token_to_id(token) if token else None
    if number is None or number >= len(head.weight):
        return None
    row = head.weight[number : number + 1].float()
    alike = sum(int((torch.cosine_similarity(rows.float(), row) > _ALIKE).sum()) for rows in head.weight.split(1024))
    return token if alike != 1 else None
