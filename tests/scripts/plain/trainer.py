"""transformers' Trainer, with no word of hpcdl."""

import torch
import transformers
from witness import STEPS, seen

config = transformers.GPT2Config(vocab_size=64, n_positions=4, n_embd=8, n_layer=1, n_head=1)


def collate(numbers):
    tokens = torch.tensor([[number % 64] * 4 for number in numbers])
    return {"input_ids": tokens, "labels": tokens, "numbers": torch.tensor(numbers)}


class Trainer(transformers.Trainer):
    def training_step(self, model, inputs, *rest):
        seen(inputs.pop("numbers").tolist())
        return super().training_step(model, inputs, *rest)


arguments = transformers.TrainingArguments(
    "out",
    per_device_train_batch_size=1,
    num_train_epochs=1,
    logging_steps=1,
    remove_unused_columns=False,
    report_to=[],
)
model = transformers.GPT2LMHeadModel(config)
Trainer(model, arguments, train_dataset=range(2 * STEPS), data_collator=collate).train()
