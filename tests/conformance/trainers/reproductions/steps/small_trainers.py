"""Tiny models in stock trainers, and one step's gradient against that of its documents alone."""

import random
import tempfile

import datasets
import torch
import transformers
import trl
from tokenizers import Tokenizer, models

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 1}
FAMILIES = {
    "llama": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
_generator = random.Random(0)
DOCUMENTS = [[_generator.randrange(2, 64) for _ in range(length)] for length in (5, 14, 7, 10, 4, 13, 6, 9)]


def make_trainer(kind, family, packing, accumulation):
    """Its first step holds all the documents."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )
    data = datasets.Dataset.from_list([{"input_ids": ids, "labels": ids} for ids in DOCUMENTS])
    rows = 4 if packing and kind == "SFTTrainer" else len(DOCUMENTS)
    options = {
        "per_device_train_batch_size": rows // accumulation,
        "gradient_accumulation_steps": accumulation,
    }
    options |= {"output_dir": tempfile.gettempdir(), "use_cpu": True, "report_to": [], "save_strategy": "no"}
    options |= {
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": 1.0,
        "max_grad_norm": 0,
        "disable_tqdm": True,
    }
    if kind == "SFTTrainer":
        arguments = trl.SFTConfig(packing=packing, max_length=20, bf16=False, **options)
        return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)
    collator = (
        transformers.DataCollatorWithFlattening()
        if packing
        else transformers.DataCollatorForSeq2Seq(tokenizer)
    )
    return transformers.Trainer(model, transformers.TrainingArguments(**options), collator, data)


def compare(*settings):
    """Trains one step of plain gradient descent, which moves the weights by just the gradient."""
    trainer = make_trainer(*settings)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.router_aux_loss_coef = 0.0
    model = trainer.model
    for ids in map(torch.tensor, DOCUMENTS):
        logits = model(input_ids=ids[None], use_cache=False).logits[0]
        loss = torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="sum")
        (loss / sum(len(own) - 1 for own in DOCUMENTS)).backward()
    alone = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    trainer.train()
    stepped = before - torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    return float((stepped - alone).norm() / alone.norm())


if __name__ == "__main__":
    print(f"{compare('SFTTrainer', 'lfm2', True, 1):.2g}")
