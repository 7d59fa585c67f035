"""An MLX module trained with in-place updates, and a moving average of its weights."""

import mlx.core as mx
from mlx import nn

import leafwise as lw


def compute_loss(model, batch):
    return nn.losses.mse_loss(model(batch["x"]), batch["y"])


mx.random.seed(0)
x = mx.random.normal((512, 4))
clean = {"x": x, "y": mx.sin(x).sum(1, keepdims=True)}
noisy = clean | {"y": clean["y"] + mx.random.normal((512, 1))}

model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
average = lw.copy(model)
untrained_loss = compute_loss(model, clean).item()

batches = lw.minibatches(noisy, 16, shuffle=0)
for _ in range(15):
    for batch in batches:
        _, grads = nn.value_and_grad(model, compute_loss)(model, batch)
        weights = lw.Tree(model.trainable_parameters())
        weights -= 0.05 * lw.Tree(grads)
        lw.lerp_inplace(average, model, 0.02)
        mx.eval(model, average)

trained_loss, averaged_loss = compute_loss(model, clean).item(), compute_loss(average, clean).item()
print(
    f"loss {untrained_loss:.3f} untrained, {trained_loss:.3f} trained, {averaged_loss:.3f} averaged"
)
assert averaged_loss < trained_loss < untrained_loss
