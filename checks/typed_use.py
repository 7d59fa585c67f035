"""Asserts the types that a type checker must infer for leafwise calls.

`make check-release` runs mypy and pyright on this file.
"""

from dataclasses import dataclass
from typing import Any, assert_type

import leafwise as lw


@dataclass
class Step:
    reward: object


def check_batching_types(steps: list[Step], tree: lw.Tree) -> None:
    batch = assert_type(lw.stack(steps), Step)
    assert_type(lw.stack(steps, pad=0, return_mask=True), tuple[Step, Step])
    assert_type(lw.cat(steps), Step)
    assert_type(lw.unstack(batch), list[Step])
    assert_type(lw.split(batch, 2), list[Step])
    assert_type(lw.chunk(batch, 2), list[Step])
    assert_type(next(iter(lw.minibatches(batch, 2))), Step)
    assert_type(lw.to(batch, library="torch"), Step)
    assert_type(tree.chunk(2), list[lw.Tree])


def check_row_operation_types(steps: list[Step], batch: Step, done: list[bool]) -> None:
    assert_type(lw.cat(steps, missing="fill", return_mask=True), tuple[Step, Step])
    assert_type(lw.where(done, batch, 0), Step)
    assert_type(lw.where(done, 0, batch), Step)
    assert_type(lw.copy(batch), Step)
    assert_type(lw.repeat(batch, 2), Step)
    assert_type(lw.take_along(batch, [0]), Step)
    assert_type(lw.swapaxes(batch, 0, 1), Step)
    assert_type(lw.pad_rows(batch, 8)[0], Step)
    assert_type(lw.split(batch, after=done), list[Step])
    assert_type(lw.scale_rows(batch, [0.5]), Step)
    assert_type(lw.random_like(batch, 0), Step)
    assert_type(lw.batch_shape(batch), tuple[int, ...])


class Params(lw.Tree):
    pass


def check_container_types(
    tree: lw.Tree, params: Params, packed: lw.Packed, done: list[bool]
) -> None:
    assert_type(tree + tree, lw.Tree)
    assert_type(1 - tree**2 / 2, lw.Tree)
    assert_type(-abs(tree), lw.Tree)
    assert_type((tree > 0) | ~(tree <= 1), lw.Tree)
    assert_type(tree.where(done, 0), lw.Tree)
    assert_type(tree.copy(), lw.Tree)
    assert_type(tree[1:].repeat(2), lw.Tree)
    assert_type(tree.at[0].set(1), lw.Tree)
    params -= 0.1 * tree
    params |= tree
    assert_type(params, Params)
    assert_type(tree == params, Any)
    assert_type(0.5 * params.copy(), Params)
    assert_type(packed[[0, 2]] * 2, lw.Packed)
    assert_type(packed.where(done, 0).copy(), lw.Packed)
    assert_type(lw.load("a.safetensors", like=params), Params)
    assert_type(lw.load("a.safetensors"), Any)
    assert_type(lw.sendable(params), Params)
