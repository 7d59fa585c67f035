"""Run distilgpt2 on texts of different lengths.

The texts are collated with padding and split into micro-batches. The outputs are concatenated and
then unstacked.
"""

from functools import partial

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import leafwise as lw

TEXTS = [
    "The capital of France is",
    "One, two, three,",
    "Trees of arrays are",
    "It was a dark and stormy night, and the",
    "Thank you very",
    "def add(a, b): return a +",
    "Hello",
]

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
dataset = [{"text": text, "tokens": tokenizer(text)} for text in TEXTS]
collate = partial(lw.collate, pad={"input_ids": tokenizer.eos_token_id, "attention_mask": 0})

with torch.no_grad():
    for batch in DataLoader(dataset, batch_size=len(TEXTS), collate_fn=collate):
        # Split seven rows into micro-batches of 3, 2 and 2. `cat` joins the outputs, including
        # their key-value caches.
        output = lw.cat(model(**micro_batch["tokens"]) for micro_batch in lw.chunk(batch, 3))
        lw.assert_close(output, model(**batch["tokens"]), atol=1e-3)

        for row in lw.unstack(batch | {"output": output}):
            length = row["tokens"].attention_mask.sum()
            next_token = row["output"].logits[length - 1].argmax()
            print(f"{row['text']!r} -> {tokenizer.decode(next_token)!r}")
