"""accelerate, Trainer and Lightning, unchanged in a cell."""

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_ranks(ranks):
    """These frameworks keep global state."""
    ranks(2, fresh=True)


def test_accelerate(run):
    run("""from accelerate import Accelerator
accelerator = Accelerator()
assert (accelerator.num_processes, accelerator.process_index) == (2, rank)
model = build()
loader = torch.utils.data.DataLoader(data.flatten(0, 1), batch_size=4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for batch in loader:
    optimizer.zero_grad(); accelerator.backward(model(batch).square().mean()); optimizer.step()
assert_trained_as_alone(model)
assert accelerator.gather(torch.tensor([rank])).tolist() == [0, 1]""")


@pytest.mark.parametrize("end", ["accelerator.end_training(); kept.append(accelerator)", "pass"])
def test_each_of_accelerates_runs_has_its_own_settings(run, end):
    cluster = run(f"""from accelerate import Accelerator
def train(precision):
    accelerator = Accelerator(mixed_precision=precision)
    dtype = accelerator.prepare(Observed(4, 2))(torch.ones(4))[1]
    assert Accelerator().mixed_precision == accelerator.mixed_precision  # A second one shares them.
    {end}
    return dtype
class Observed(torch.nn.Linear):
    def forward(self, x):
        return (y := super().forward(x)), str(y.dtype)
kept = []
dtypes = [train("bf16"), train(None)]""")
    cluster.run('dtypes += [train("bf16")]')
    assert cluster.pull("dtypes", rank=0) == ["torch.bfloat16", "torch.float32", "torch.bfloat16"]


@pytest.mark.timeout(600)
@pytest.mark.long
def test_trainer_fine_tunes_a_language_model(run):
    run("""from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
name, no_dropout = "distilbert/distilgpt2", dict(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
tokens = AutoTokenizer.from_pretrained(name)([f"rank {n} waits for rank {n + 1}" for n in range(4)])
ids = torch.tensor(tokens["input_ids"])
labels = ids.index_fill(1, torch.tensor(0), -100)  # Trainer counts the first, which has no loss.
model = AutoModelForCausalLM.from_pretrained(name, **no_dropout)
alone = copy.deepcopy(model).train()
arguments = TrainingArguments(
    "out", per_device_train_batch_size=2, max_steps=2, optim="sgd", learning_rate=1e-3,
    lr_scheduler_type="constant", max_grad_norm=0, save_strategy="no", report_to=[],
)
rows = [{"input_ids": row, "labels": own} for row, own in zip(ids, labels)]
Trainer(model, arguments, train_dataset=rows).train()
first = alone.transformer.ln_f.weight.clone()
optimizer = torch.optim.SGD(alone.parameters(), lr=1e-3)
for _ in range(2):
    optimizer.zero_grad(); alone(ids, labels=labels).loss.backward(); optimizer.step()
assert not torch.allclose(alone.transformer.ln_f.weight, first, atol=1e-5, rtol=0)
for got, expected in zip(model.parameters(), alone.parameters(), strict=True):
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=0)""")


def test_lightning(run):
    cluster = run("""import lightning
class Lesson(lightning.LightningModule):
    def __init__(self):
        super().__init__(); self.model = build()
    def training_step(self, batch, index):
        return self.model(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

def fit():
    rows, lesson = data.flatten(0, 1), Lesson()
    sampler = torch.utils.data.DistributedSampler(rows, shuffle=False)
    trainer = lightning.Trainer(accelerator="cpu", devices=world_size, strategy="ddp", max_epochs=1)
    trainer.fit(lesson, torch.utils.data.DataLoader(rows, batch_size=4, sampler=sampler))
    assert (trainer.world_size, trainer.global_rank) == (2, rank)
    assert_trained_as_alone(lesson)
fit()""")
    cluster.run("fit()")
