"""A short `Trainer` run, shared by the single-process and the distributed tests."""

import torch
from tiny import tokens
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments

DOCUMENTS = [tokens(20 + 3 * i, seed=i) for i in range(16)]


def collate_padded(documents):
    ids = pad_sequence([document["input_ids"] for document in documents], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def collate_packed(documents):
    return DataCollatorWithFlattening()([{"input_ids": document["input_ids"].tolist()} for document in documents])


def loss_curve(model, folder, collate=collate_padded, resume=None, ranks=1, **options):
    arguments = TrainingArguments(
        str(folder), max_steps=20, learning_rate=3e-4, logging_steps=1, use_cpu=True, disable_tqdm=True,
        per_device_train_batch_size=4 // ranks, gradient_accumulation_steps=2,
        save_strategy="steps" if "save_steps" in options else "no", **options,
    )  # fmt: skip
    trainer = Trainer(model, arguments, collate, [{"input_ids": document} for document in DOCUMENTS])
    torch.manual_seed(0)
    trainer.train(resume and str(resume))
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
