"""One GRPO step on distilgpt2: sample several replies per chat, and reinforce the better ones."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import leafwise as lw

GROUP_SIZE, REPLY_LENGTH, MICRO_BATCH_COUNT = 4, 6, 3
QUESTIONS = [
    ("Name a colour.", "red"),
    ("What is the capital of France, the country west of Germany and north of Spain?", "paris"),
    ("Count to three.", "one two three"),
]

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}bot:"
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval().requires_grad_(False)
# Only the last layer is trained.
trainable_params = dict(model.transformer.h[-1].requires_grad_().named_parameters())
optimizer = torch.optim.SGD(trainable_params.values(), 0.01)


def create_sample(question, truth):
    chat = [{"role": "user", "content": question}]
    return {"chat": chat, "truth": truth, **tokenizer.apply_chat_template(chat, return_dict=True)}


def run_model(tokens, new_token_count, cache=None):
    """Run the model on the last `new_token_count` tokens of each row.

    Return the logits and the key-value cache.
    """
    mask = tokens.attention_mask
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    ids = tokens.input_ids[:, -new_token_count:]
    return model(ids, cache, attention_mask=mask, position_ids=positions[:, -new_token_count:])[:2]


@torch.no_grad()
def generate_replies(prompts):
    """Sample `GROUP_SIZE` replies to each prompt, and return them as one batch.

    The model processes each prompt once. Its key-value cache is then repeated for each reply.
    """
    prompts.output = run_model(prompts, prompts.input_ids.shape[1])
    batch = lw.repeat(prompts, GROUP_SIZE)
    (logits, cache), logps = batch.pop("output"), []
    tokens = batch.select("input_ids", "attention_mask")
    for _ in range(REPLY_LENGTH):
        policy = torch.distributions.Categorical(logits=logits[:, -1:])
        ids = policy.sample()
        logps.append(policy.log_prob(ids))
        tokens = lw.cat([tokens, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}], 1)
        logits, cache = run_model(tokens, 1, cache)
    batch.update(tokens, logp=lw.cat(logps, 1))
    return batch


def compute_reward(row):
    """Return a toy reward: the fraction of the true answer's letters that occur in the reply."""
    reply = tokenizer.decode(row.input_ids[-REPLY_LENGTH:]).lower()
    return len(set(row.truth) & set(reply)) / len(set(row.truth))


def compute_reply_logp(micro_batch):
    # Skip the padding that all rows of the micro-batch share.
    start = micro_batch.attention_mask.argmax(1).min()
    tokens = micro_batch.select("input_ids", "attention_mask")[:, start:]
    logits = run_model(tokens, tokens.input_ids.shape[1])[0][:, -REPLY_LENGTH - 1 : -1]
    return torch.distributions.Categorical(logits=logits).log_prob(
        micro_batch.input_ids[:, -REPLY_LENGTH:]
    )


def accumulate_gradients(micro_batch, row_count):
    logp = compute_reply_logp(micro_batch)
    objective = lw.scale_rows((logp - micro_batch.logp).exp(), micro_batch.advantage)
    loss = -objective.mean(1).sum() / row_count
    loss.backward()
    return {"loss": loss.item(), "tokens": micro_batch.attention_mask.sum(), "logp": logp.detach()}


pad = {"input_ids": tokenizer.eos_token_id, "attention_mask": 0}
samples = [create_sample(*pair) for pair in QUESTIONS]
batch = generate_replies(
    lw.Tree(lw.collate(samples, pad=pad, pad_side="left", pad_multiple=8, keep="chat"))
)

batch.reward = torch.tensor([compute_reward(row) for row in batch.unstack()])
groups = batch.reshape(-1, GROUP_SIZE, batch_ndim=1)
batch.advantage = (groups.reward - groups.reward.mean(1, keepdim=True)).flatten()

micro_batches = batch.chunk(MICRO_BATCH_COUNT, weights=batch.attention_mask.sum(1))
metrics = lw.cat(
    [accumulate_gradients(micro_batch, batch.batch_size()) for micro_batch in micro_batches],
    scalars="stack",
)
grads = lw.map(lambda parameter: parameter.grad, trainable_params)
lw.assert_finite(grads)
optimizer.step()

print(f"tokens in each micro-batch: {metrics['tokens'].tolist()}, gradient {lw.norm(grads):.3f}")
for row in groups.take_along(groups.reward.argmax(1, keepdim=True), 1).squeeze(1).unstack():
    print(f"{row.chat[0]['content']!r} -> {tokenizer.decode(row.input_ids[-REPLY_LENGTH:])!r}")

# Check that the cache stayed aligned with its rows, and that the optimizer step made the better
# replies more likely.
lw.assert_close(metrics["logp"], batch.logp, atol=1e-3)
with torch.no_grad():
    assert lw.scale_rows(compute_reply_logp(batch) - batch.logp, batch.advantage).sum() > 0
