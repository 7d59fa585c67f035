"""Tests for joining values that scipy, tokenizers and tensordict produce."""

import pytest
import scipy.stats
import tokenizers
import torch
import transformers
from tensordict import NonTensorData, NonTensorStack, TensorDict, tensorclass

import leafwise as lw

pytestmark = pytest.mark.needs("torch", "transformers", "tensordict")


def test_stack_rejects_ttest_results_with_different_attributes():
    results = [scipy.stats.ttest_1samp(values, 0) for values in ([1, 2, 4], [1, 5, 6, 9])]
    with pytest.raises((lw.StructureError, lw.LeafError), match="attribute"):
        lw.stack(results)


@pytest.mark.parametrize("texts", [["a a", "a"], ["a a", "a  a"], ["", "a"]])
def test_padded_offset_mapping_matches_tokenizer_padding(texts):
    word_tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"[PAD]": 0, "a": 1}, "[PAD]")
    )
    word_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer, pad_token="[PAD]"
    )
    batch = lw.collate([tokenizer(text, return_offsets_mapping=True) for text in texts], pad=0)
    expected = tokenizer(texts, return_offsets_mapping=True, padding=True, return_tensors="pt")
    torch.testing.assert_close(dict(batch), dict(expected))


def create_batch(row_count, entry):
    is_shared = not isinstance(entry, list)
    batch = TensorDict({"x": torch.arange(row_count), "inner": {}}, [row_count])
    for key in ("name", ("inner", "name")):
        batch[key] = (
            NonTensorData(entry, batch_size=[row_count]) if is_shared else NonTensorStack(*entry)
        )
    return batch


def get_rows(batch, key):
    return [row[key] for row in batch.unbind(0)]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("shared", ["s", 5, None, range(2)])
@pytest.mark.parametrize("other", [["a", "b", "c"], "t"])
def test_cat_expands_shared_entry(shared, other, order):
    batches = [create_batch(2, shared), create_batch(3, other)][::order]
    joined = lw.cat([{"batch": batch} for batch in batches])["batch"]
    assert joined.batch_size == (5,)
    for key in ("name", ("inner", "name")):
        assert get_rows(joined, key) == get_rows(batches[0], key) + get_rows(batches[1], key)
    assert lw.cat(batches[:1] * 2)["name"] == torch.cat(batches[:1] * 2)["name"]


# In tensordict 0.10, torch.cat rejects this input.
@pytest.mark.needs(tensordict=">=0.16")
def test_cat_of_shared_and_per_row_strings_matches_torch():
    batches = [create_batch(2, "s"), create_batch(2, ["a", "b"])]
    assert lw.cat(batches)["name"] == torch.cat(batches)["name"] == ["s", "s", "a", "b"]
    assert batches[0]["name"] == "s"
    for join in (lw.stack, lw.collate):
        assert join(batches)["name"] == [["s", "s"], ["a", "b"]]
    with pytest.raises(lw.LeafError, match="must be equal"):
        lw.cat(batches, static="name")


def test_cat_expands_shared_field_of_tensorclass():
    @tensorclass
    class Batch:
        x: torch.Tensor
        name: str

    joined = lw.cat([Batch(torch.ones(2), name, batch_size=[2]) for name in "ab"])
    assert [row.name for row in joined.unbind(0)] == ["a", "a", "b", "b"]
    assert [row.name for row in lw.getitem(joined, [3, 0]).unbind(0)] == ["b", "a"]


def test_nested_tensordict_without_tensors_gets_result_batch_size():
    batch = create_batch(3, ["a", "b", "c"])
    for actual, expected in (
        (lw.getitem(batch, [2, 0]), batch[[2, 0]]),
        (lw.getitem(batch, 1), batch[1]),
        (lw.stack([batch] * 2), torch.stack([batch] * 2)),
        (lw.cat([batch.exclude("x")] * 2), torch.cat([batch.exclude("x")] * 2)),
    ):
        assert actual.batch_size == actual["inner"].batch_size == expected.batch_size
        assert actual["inner", "name"] == expected["inner", "name"]
