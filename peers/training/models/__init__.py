"""A task's model: its architecture, weights, tokenizer, chat template and adapters."""
