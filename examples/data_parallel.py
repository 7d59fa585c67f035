"""Data-parallel training on trees: torchrun --nproc-per-node 2 examples/data_parallel.py"""

import time

import torch
import torch.distributed as dist

import leafwise as lw
from leafwise.distributed import all_gather, all_reduce, broadcast, scatter


def predict_targets(params, x):
    return x @ params.weight + params.bias


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())

params = data = None
if dist.get_rank() == 0:
    params = lw.Tree(weight=torch.randn(3), bias=torch.zeros(()))
    x = torch.randn(101, 3)
    data = lw.Tree(x=x, y=x @ torch.tensor([1.0, 2, 3]) + 4, id=[f"row {n}" for n in range(101)])
# With two ranks, the shards have 51 and 50 rows.
params, shard = broadcast(params), scatter(data)

for _ in range(60):
    tracked_params = params.detach().requires_grad_()
    (predict_targets(tracked_params, shard.x) - shard.y).square().sum().backward()
    total = all_reduce(lw.Tree(grads=tracked_params.grad, row_count=shard.batch_size()))
    params -= 0.1 * total.grads / total.row_count

results = all_gather(lw.Tree(id=shard.id, y=predict_targets(params, shard.x)))
if dist.get_rank() == 0:
    lw.assert_close(results, lw.exclude(data, "x"), atol=1e-2)
    print(f"weight {params.weight.round(decimals=2).tolist()}, bias {params.bias:.2f}")
time.sleep(0.1)  # torch 2.5 deadlocks if gloo's threads are still freeing the last tensors.
dist.destroy_process_group()
