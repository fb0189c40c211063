"""A Lightning job that knows nothing of rankwise. Rank 1 reads slowly, and an epoch ends after step 6."""

import os
import time

import lightning
import torch


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        time.sleep(0.02 * int(os.environ.get("LOCAL_RANK", 0)))
        return torch.randn(256), index % 10


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(256, 10)

    def training_step(self, batch, _):
        loss = torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=10, logger=False)
trainer.fit(Classifier(), torch.utils.data.DataLoader(Samples(), 4))
