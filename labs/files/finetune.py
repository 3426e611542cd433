"""Fine-tunes a small BERT to tell whether a row of numbers rises. There is no word of hpcdl here.

`python finetune.py pretrain` makes the model to start from, in place of a download.
"""

import sys

import torch
import transformers as hf

hf.set_seed(0)
starts, rises = torch.randint(5, 35, (2200, 1)), torch.randint(2, (2200,))
rows = starts + torch.where(rises[:, None] == 1, torch.arange(8), 7 - torch.arange(8))
examples = [{"input_ids": row, "labels": label} for row, label in zip(rows, rises, strict=True)]

if sys.argv[1:] == ["pretrain"]:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.BertConfig(vocab_size=48, num_hidden_layers=1, initializer_range=0.1, **sizes)
    model = hf.BertForMaskedLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
    for batch in rows.split(20):
        hidden = torch.rand(batch.shape) < 0.2
        optimizer.zero_grad()
        model(batch.masked_fill(hidden, 1), labels=batch.masked_fill(~hidden, -100)).loss.backward()
        optimizer.step()
    model.save_pretrained("small-bert")
    print("Saved small-bert")
    sys.exit()


def accuracy(result):
    return {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}


trainer = hf.Trainer(
    hf.AutoModelForSequenceClassification.from_pretrained(sys.argv[1]),
    hf.TrainingArguments(
        "finetuned",
        per_device_train_batch_size=32,
        learning_rate=0.005,
        num_train_epochs=5,
        logging_steps=10,
        eval_strategy="epoch",
        report_to=[],
    ),
    train_dataset=examples[:2000],
    eval_dataset=examples[2000:],
    compute_metrics=accuracy,
)
trainer.train()
