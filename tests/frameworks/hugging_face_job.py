"""A Trainer job that knows nothing of rankwise. Rank 1 reads slowly, and a checkpoint is saved after step 6."""

import os
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments


class Text(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, _):
        time.sleep(0.03 * int(os.environ["RANK"]))
        tokens = torch.randint(8000, (128,))
        return {"input_ids": tokens, "labels": tokens}


sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
arguments = TrainingArguments("saved", use_cpu=True, ddp_backend="gloo", max_steps=10, save_steps=6, **batches)
Trainer(LlamaForCausalLM(LlamaConfig(vocab_size=8000, **sizes)), arguments, train_dataset=Text()).train()
