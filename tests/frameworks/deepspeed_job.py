"""A ZeRO job with two groups of parameters, which knows nothing of rankwise. Rank 1 reads slowly."""

import os
import sys
import time

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
from torch import nn


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, _):
        time.sleep(0.03 * int(os.environ["RANK"]))
        return torch.randn(16)


sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile C++, and bypass gloo
deepspeed.init_distributed("gloo")
model = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))
groups = [{"params": [weight for weight in model.parameters() if weight.dim() == dim]} for dim in (1, 2)]
buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 10_000)
settings = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": int(sys.argv[1]), **buckets},
}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=settings)[0]
for batch in torch.utils.data.DataLoader(Rows(), batch_size=2):
    engine.backward(engine(batch).square().mean())
    engine.step()
