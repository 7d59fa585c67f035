"""The validated padding, missing-key and mask options of `stack`, `cat` and `collate`."""

from typing import Any, Final, final

import numpy as np

from ...aliases import Leaf, Shape
from ...backends.indices import Indices
from ...engine.arguments import is_atomic_argument, validate_positive_int
from ...engine.keyed_options import is_keyed_option, resolve_keyed_option
from ...engine.leaves import Leaves
from ...engine.scalars import ScalarColumn, make_length_mask
from ...errors import LeafError
from ...paths import format_value


@final
class Padding:
    """The padding options of one leaf. The leaf is padded only if `value` is not None.

    The length of axis `i` of a sample is rounded up to a multiple of `multiples[i]`. `fill` is the
    value to use for a tree that lacks the leaf.
    """

    def __init__(self, value: Any, side: Any, multiple: Any, fill: Any) -> None:
        if side != "right" and side != "left":
            raise ValueError(f'pad_side must be "left" or "right", got {side!r}')
        self.value = value
        self.pads_left = bool(side == "left")
        self.fill = value if fill is None else fill
        self.has_multiple_per_axis = isinstance(multiple, (tuple, list))
        self.multiples: Shape = ()
        if multiple is not None and value is not None:
            multiples = multiple if self.has_multiple_per_axis else [multiple]
            self.multiples = tuple(
                [validate_positive_int(item, "pad_multiple") for item in multiples]
            )

    def replace_value(self, value: Any) -> "Padding":
        """Return a copy of these options that pads with `value`."""
        padding = Padding(value, "left" if self.pads_left else "right", self.multiples, None)
        padding.has_multiple_per_axis = self.has_multiple_per_axis
        return padding

    def check_multiples(self, ndim: int, varying_axes: list[int]) -> None:
        """Raise LeafError if the `pad_multiple` option is invalid for a leaf.

        `ndim` is the number of axes to pad, and `varying_axes` are the axes whose lengths differ
        between trees. A single multiple applies to axis 0, so it is rejected if a later axis
        varies, such as the width of an image.
        """
        if self.has_multiple_per_axis and 0 < ndim < len(self.multiples):
            raise LeafError(
                f"pad_multiple has {len(self.multiples)} values, but the leaf has only {ndim} "
                "axes to pad"
            )
        if not self.has_multiple_per_axis and len(self.multiples) > 0 and any(varying_axes):
            example = tuple(
                [self.multiples[0] if axis in varying_axes else 1 for axis in range(ndim)]
            )
            raise LeafError(
                "a single pad_multiple applies to the first axis, but the lengths differ along a "
                f"later axis (the varying axes are {varying_axes}); "
                f"pass one multiple per axis for this key, such as {example}"
            )

    def collect_scalars(self, group: list[Leaf]) -> ScalarColumn:
        """Return the numbers, strings or lists in `group` as a `ScalarColumn` with this padding."""
        scalars = ScalarColumn(group, self.value, self.pads_left, self.multiples, self.fill)
        if len(self.multiples) > 0:
            self.check_multiples(len(scalars.shape) - 1, scalars.ragged_axes)
        return scalars


_NO_PADDING: Final = Padding(None, "right", None, None)


@final
class JoinOptions:
    """The options of one call of `stack`, `cat` or `collate`.

    `is_strict` is true if padding, filling and masks are all disabled. `is_keyed` is true if an
    option has separate values for different keys. In that case, call `resolve_keyed_options` before
    `get_padding`.
    """

    def __init__(
        self,
        pad: Any = None,
        side: Any = "right",
        multiple: Any = None,
        missing: Any = "error",
        fill: Any = None,
        return_mask: Any = False,
    ) -> None:
        if missing != "error" and missing != "fill":
            raise ValueError(f'missing must be "error" or "fill", got {missing!r}')
        if multiple is not None and pad is None:
            raise ValueError(
                f"pad_multiple={format_value(multiple)} requires pad=; "
                "pass the padding value, such as pad=0"
            )
        if fill is not None and missing != "fill":
            raise ValueError(
                'fill= applies only to missing keys, so it requires missing="fill"; '
                f"got fill={format_value(fill)} and missing={missing!r}"
            )
        self.pad = pad
        self.side = side
        self.multiple = multiple
        self.fill = fill
        self.fills_missing_keys = bool(missing == "fill")
        self.returns_mask = bool(return_mask)
        self.is_strict = pad is None and not self.fills_missing_keys and not self.returns_mask
        self.is_keyed = False
        self.paddings = [_NO_PADDING]
        if not self.is_strict or side != "right":
            self.is_keyed = is_keyed_option(pad) or is_keyed_option(side) or is_keyed_option(fill)
            self.is_keyed = self.is_keyed or (
                is_keyed_option(multiple) and not is_atomic_argument(multiple)
            )
            self.paddings = [] if self.is_keyed else [Padding(pad, side, multiple, fill)]
        # A padded result of at least this many bytes becomes a `DeferredPaddedStack`.
        # The value -1 disables deferral.
        self.min_deferred_bytes = -1
        self.cached_mask: Any = None
        self.cache_key: Any = None
        self.cached_indices: Indices | None = None

    def resolve_keyed_options(self, leaves: Leaves) -> None:
        """Create a `Padding` for each of `leaves` from the options that have per-key values.

        Raise an error if an option names a key that is not in the tree, because the key is probably
        misspelled. The `pad` option is exempt from this check. With `missing="fill"`, all options
        are exempt.
        """
        if not self.is_keyed:
            return
        requires_keys = not self.fills_missing_keys
        pads = resolve_keyed_option(leaves, self.pad, "pad", None, must_exist=False)
        sides = resolve_keyed_option(leaves, self.side, "pad_side", "right", requires_keys)
        multiples = resolve_keyed_option(
            leaves, self.multiple, "pad_multiple", None, requires_keys, is_atomic_argument
        )
        fills = resolve_keyed_option(leaves, self.fill, "fill", None, requires_keys)
        self.paddings = [
            Padding(pads[i], sides[i], multiples[i], fills[i]) for i in range(len(pads))
        ]

    def get_padding(self, index: int) -> Padding:
        return self.paddings[index if self.is_keyed else 0]

    def get_row_mask(self, lengths: list[int], max_length: int, pads_left: bool) -> Any:
        """Return a NumPy mask of shape `(len(lengths), max_length)` that is false for padding.

        The leaves of a sample often have the same lengths, so the last result is cached.
        """
        key = [max_length, pads_left, lengths]
        if key != self.cache_key:
            self.cached_mask = make_length_mask(lengths, max_length, pads_left)
            self.cache_key, self.cached_indices = key, None
        return self.cached_mask

    def get_row_indices(self, lengths: list[int], max_length: int, pads_left: bool) -> Indices:
        """Return the indices that gather a padded batch from an array of unpadded rows.

        That array must hold the rows of all samples, followed by one row of padding. The indices
        select `max_length` rows for each sample.
        """
        mask = self.get_row_mask(lengths, max_length, pads_left)
        indices = self.cached_indices
        if indices is None:
            row_count = sum(lengths)
            flat_indices = np.full(len(lengths) * max_length, row_count)
            flat_indices[mask.ravel()] = np.arange(row_count)
            indices = self.cached_indices = Indices(flat_indices)
        return indices


def create_join_options(
    pad: Any, side: Any, multiple: Any, missing: Any, fill: Any, return_mask: Any
) -> JoinOptions:
    """Create a `JoinOptions` from the arguments.

    torch.compile cannot trace compiled extension code. It can substitute a Python version for a
    function, but not for a class, so callers use this function instead of the constructor.
    """
    return JoinOptions(pad, side, multiple, missing, fill, return_mask)
