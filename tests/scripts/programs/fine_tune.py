"""Trains a tiny language model with transformers' Trainer, from dataclass arguments."""

from dataclasses import dataclass

import events
import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments


@dataclass
class ModelArguments:
    width: int = 16


class Events(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        events.at_step(state.global_step)


def main():
    parser = HfArgumentParser((ModelArguments, TrainingArguments))
    model_args, training_args = parser.parse_args_into_dataclasses()
    transformers.set_seed(training_args.seed)
    tokens = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(n_embd=model_args.width, n_layer=1, n_head=2, **tokens))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (64, 8))]
    trainer = Trainer(model, training_args, None, rows, rows[:8], callbacks=[Events()])
    assert training_args.world_size == 2
    trainer.train()
    trainer.save_model("result")
    losses = [each.get("loss") or each.get("eval_loss") for each in trainer.state.log_history]
    torch.save(losses, f"result/losses{training_args.process_index}.pt")


if __name__ == "__main__":
    main()
