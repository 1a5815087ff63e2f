"""TRL's SFTTrainer and peft in cells, on a tiny Llama, against a plain loop in one process."""

import pytest

from nbdist import RankError
from tests.faults.healthy import fails
from tests.faults.test_safe_points import stop_soon
from tests.frameworks.test_deepspeed import IMPORT, READY
from tests.frameworks.test_stopping import steps_in

pytestmark = [pytest.mark.libraries, pytest.mark.timeout(600)]

# The eight examples are one step's batch, so their order does not matter.
LLAMA = """import datasets, peft, tokenizers, transformers, trl
datasets.disable_progress_bars(); transformers.logging.disable_progress_bar()
words = ["<pad>", "</s>", "rank", "waits", "for", *"012345678"]
splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}))
splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=splitter, pad_token="<pad>", eos_token="</s>"
)
examples = [{"prompt": f"rank {n} waits", "completion": f" for rank {n + 1}"} for n in range(8)]
ids = torch.tensor(tokenizer([e["prompt"] + e["completion"] + "</s>" for e in examples]).input_ids)
labels = ids.index_fill(1, torch.arange(3), -100)

def build():
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(
        vocab_size=len(words), hidden_size=16, intermediate_size=32, num_hidden_layers=2,
        num_attention_heads=2, initializer_range=0.2, pad_token_id=0, eos_token_id=1,
    ))
    adapters = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapters) if lora else model

def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]

SGD = {"lr": 0.01, "momentum": 0.9}

def sgd(model):
    return torch.optim.SGD(trainable(model), **SGD)

def assert_as_alone(model, steps):
    alone = build()
    optimizer, start = sgd(alone), trainable(alone)[-1].clone()
    for _ in range(steps):
        optimizer.zero_grad(); alone(ids, labels=labels).loss.backward(); optimizer.step()
    assert not torch.allclose(trainable(alone)[-1], start, atol=1e-3, rtol=0)
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), atol=1e-5, rtol=0)

def fail_on_rank_1(*_):
    assert rank != 1, "injected"
"""
SFT = """
class Until(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step >= until

def new_trainer():
    model = build()
    arguments = trl.SFTConfig(
        folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=10**5,
        lr_scheduler_type="constant", max_grad_norm=0, save_steps=1, save_total_limit=2,
        use_cpu=True, bf16=False, report_to=[], logging_strategy="no", disable_tqdm=True,
    )
    return trl.SFTTrainer(
        model, arguments, train_dataset=datasets.Dataset.from_list(examples), callbacks=[Until()],
        processing_class=tokenizer, optimizer_cls_and_kwargs=(torch.optim.SGD, SGD),
    )

def train_to(step, **options):
    global until
    until = step
    trainer.train(**options)

trainer = new_trainer()
"""
LOOP = """
model = torch.nn.parallel.DistributedDataParallel(build())
optimizer, step = sgd(model), 0

def train_to(last):
    global step
    while step < last:
        optimizer.zero_grad()
        model(ids[rank::2], labels=labels[rank::2]).loss.backward()
        optimizer.step()
        step += 1
"""


@pytest.fixture
def start(ranks, tmp_path):
    def start(code, lora):
        cluster = ranks()
        cluster.push({"lora": lora, "folder": str(tmp_path)})
        cluster.run(IMPORT + LLAMA + code)
        return cluster

    return start


@pytest.fixture(params=[False, True], ids=["every weight", "LoRA"])
def sft(start, request):
    return start(SFT, lora=request.param)


def test_sft_trains_as_one_process_does(sft):
    sft.run("train_to(4); assert_as_alone(trainer.model, 4)")


def test_sft_stops_between_steps_and_resumes(sft):
    message = stop_soon(sft, "train_to(10**5)", calls=80)
    steps = steps_in(message)
    assert message.endswith(READY)
    sft.run(f"""assert trainer.state.global_step == {steps}
assert_as_alone(trainer.model, {steps})
train_to({steps + 2}, resume_from_checkpoint=True)
assert_as_alone(trainer.model, {steps + 2})""")


@pytest.mark.parametrize("renew", ["", "trainer = new_trainer()"], ids=["same", "new"])
def test_sft_resumes_after_a_fault_in_the_backward_pass(sft, renew):
    # In the third step's second pass, which reduces the gradients.
    code = """passes = iter(range(1, 7))
def count(_):
    if next(passes) == 6: fail_on_rank_1()
with trainable(trainer.model)[1].register_hook(count):
    train_to(4)"""
    message = fails(RankError, sft, code, [1])
    assert "injected" in message and "were dropped, with those of 1 earlier pass" in message
    sft.run(f"""assert_as_alone(trainer.model, 2)
{renew}
train_to(4, resume_from_checkpoint=True)
assert_as_alone(trainer.model, 4)""")


def test_lora_in_a_loop_of_ones_own_survives_a_stop_and_a_fault(start):
    cluster = start(LOOP, lora=True)
    steps = steps_in(stop_soon(cluster, "train_to(10**5)"))
    cluster.run(f"assert step == {steps}; assert_as_alone(model.module, step)")
    code = "with trainable(model)[1].register_hook(fail_on_rank_1): train_to(step + 1)"
    assert "The gradients of `model` were dropped." in fails(RankError, cluster, code, [1])
    cluster.run(f"""train_to({steps + 2})
if rank == 0: model.module.save_pretrained(folder)
dist.barrier()
loaded = peft.PeftModel.from_pretrained(build().unload(), folder)
assert_as_alone(loaded, {steps + 2})""")
