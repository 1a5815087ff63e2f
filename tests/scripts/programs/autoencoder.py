"""Trains with Lightning, at the top level, with no `main`."""

import os

import events
import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class AutoEncoder(lightning.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(8, 3), nn.Dropout(0.1), nn.Linear(3, 8))

    def training_step(self, batch, index):
        self.log("loss", loss := (self.layers(batch) - batch).square().mean(), prog_bar=True)
        events.at_step(self.global_step)
        return loss

    def validation_step(self, batch, index):
        self.log("error", (self.layers(batch) - batch).abs().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


lightning.seed_everything(0)
model, data = AutoEncoder(0.05), torch.randn(72, 8)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3)
trainer.fit(model, DataLoader(data[:64], 4, shuffle=True), DataLoader(data[64:], 4))
os.makedirs("result", exist_ok=True)
torch.save((model.state_dict(), trainer.callback_metrics), f"result/{trainer.global_rank}.pt")
