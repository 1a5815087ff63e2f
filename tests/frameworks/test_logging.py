"""What Trainer and Lightning log reaches the chart with no code."""

import pytest

from tests.long_runs.conftest import CPU_AND_GPU, options, start  # noqa: F401
from tests.runs.model import Model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

TRAINER = """
from transformers import Trainer, TrainingArguments
class Net(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}
rows = [{"x": torch.full((2,), n / 8), "labels": torch.ones(1)} for n in range(16)]
def train(steps, every):
    arguments = TrainingArguments(
        "out", per_device_train_batch_size=2, max_steps=steps, logging_steps=every,
        eval_strategy="steps", eval_steps=4, save_strategy="no", report_to=[], disable_tqdm=True,
        use_cpu=device.type == "cpu",
    )
    trainer = Trainer(Net(2, 1), arguments, None, rows, rows[:4])
    trainer.train()
    return trainer
first, second = train(4, 2), train(8, 6)
"""
LIGHTNING = """
import PACKAGE as pl
class Lesson(pl.LightningModule):
    def __init__(self):
        super().__init__(); self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch, index):
        self.log("train_loss", torch.tensor(float(self.global_step + rank), device=self.device))
        return self.layer(batch).square().mean()
    def validation_step(self, batch, index):
        self.log("val_loss", 10.0 + self.current_epoch, sync_dist=True)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.25)
loader = torch.utils.data.DataLoader(torch.ones(16, 2), 2)
for more in ({"callbacks": [pl.callbacks.LearningRateMonitor("epoch")]}, {"logger": False}):
    pl.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, log_every_n_steps=2,
        enable_checkpointing=False, enable_progress_bar=False, **more,
    ).fit(Lesson(), loader, loader)
"""


def charted(driver):
    model = Model()
    model.ask = driver.session.ask
    return model


@pytest.mark.long_if(when=lambda options: options == "gpu")  # noqa: F811
@CPU_AND_GPU
def test_trainer(start, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    model = charted(driver := start())
    driver.run(TRAINER)
    driver.run("first = first.state.log_history; second.evaluate()")
    histories = driver.value("first, second.state.log_history[:-1]")[0]
    for own, ours in ("loss", "train/loss"), ("eval_loss", "eval/loss"):
        logged = [[each[own] for each in history if own in each] for history in histories]
        assert all(logged) and model.lines(ours) == {"run-1": logged[0], "run-2": logged[1]}


@pytest.mark.long_if(when=lambda package: package == "pytorch_lightning")
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning(start, tmp_path, monkeypatch, package):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    model = charted(driver := start())
    driver.run(LIGHTNING.replace("PACKAGE", package))
    assert model.lines("train_loss") == dict.fromkeys(["run-1", "run-2"], [1.5, 3.5, 5.5, 7.5])  # noqa: RUF024
    assert model.lines("val_loss") == {"run-1": [10, 11], "run-2": [10, 11]}
    assert model.lines("lr-SGD") == {"run-1": [0.25, 0.25]}
    assert sum("train_loss" in row for row in driver.cluster.metrics()) == 2 * 2 * 4


@pytest.mark.long
def test_fabric_and_values_that_cannot_be_charted(start):  # noqa: F811
    model = charted(driver := start(1))
    driver.run("""import lightning
fabric = lightning.Fabric(accelerator="cpu")
for step in range(2):
    fabric.log("loss", torch.tensor(step), step)
    fabric.log_dict({"time": 3, "note": "text", 7: 1}, step=step)""")
    many = "fabric.log_dict({f'layer{n}': 0 for n in range(300)} | {'loss': 2}, 2)"
    assert "not 'layer252'" in "".join(driver.run(f"{many}; nbdist.log(own=1)").printed)
    assert (model.lines(), model.lines("my_time")) == ({"run-1": [0, 1, 2]}, {"run-1": [3, 3]})
