"""Hugging Face's models, made small, each with a batch as its collator would give it."""

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.checking.catalogue.communication import line, own
from tests.checking.catalogue.models import VOCABULARY, examples, make, text

WORDS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "vocab_size": VOCABULARY}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=32, n_layer=2, n_head=4, **WORDS)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, num_key_value_heads=2)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL)),
    "mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(**SMALL, num_key_value_heads=2, num_local_experts=4)
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(d_model=32, d_kv=8, d_ff=64, num_layers=2, decoder_start_token_id=0, **WORDS)
    ),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**SMALL, image_size=24, patch_size=8, num_labels=11)
    ),
}


def step(model, batch):
    outputs = model(**batch)
    outputs.loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    return outputs


def build(name, split, dtype, device, seed=0):
    model = make(MODELS[name], dtype, device, seed=seed).train()
    x, _ = text(device)
    batch = {"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x}
    if name == "vit":
        x, y = examples(dtype, device, (8, 3, 24))
        batch = {"pixel_values": x, "labels": y[:, 0, 0]}
    if split == "tensor":
        columns = "self_attn.q_proj self_attn.k_proj self_attn.v_proj mlp.gate_proj mlp.up_proj"
        plan = {each: ColwiseParallel() for each in columns.split()}
        plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
        for layer in model.model.layers:
            parallelize_module(layer, line(device), plan)
        return {"step": lambda m, b: m(**b).loss.backward(), "model": model, "batch": batch}
    if split == "ddp":
        model = DistributedDataParallel(model)
    else:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
        for part in model.modules():
            if (
                type(part).__name__ in model._no_split_modules
                and "Embed" not in type(part).__name__
            ):
                fully_shard(part, mesh=line(device))
        fully_shard(model, mesh=line(device))
    batch = hf.BatchEncoding({key: own(value, 0, dist.group.WORLD) for key, value in batch.items()})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    return {"step": step, "model": model, "batch": batch, "optimizer": optimizer}
