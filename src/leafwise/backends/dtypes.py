"""Library-independent dtypes, identified by the names that all the libraries share."""

import math
import re
import sys
from typing import Final, final

from ..errors import LeafError
from ..paths import format_value
from .aliases import NativeDType, Scalar

# The dtype categories, in promotion order.
BOOL: Final = 0
INTEGER: Final = 1
FLOAT: Final = 2
COMPLEX: Final = 3
OTHER: Final = 4  # The category of strings, objects, dates and PRNG keys.

FLOAT32_MAX_EXACT_INT: Final = 1 << 24  # float32 represents every integer up to this value.


@final
class DType:
    """A dtype's name, category and precision.

    `min_value` and `max_value` are the smallest and largest finite values of the dtype.
    """

    def __init__(
        self,
        name: str,
        category: int,
        min_value: Scalar = 0,
        max_value: Scalar = 0,
        significant_bits: int = 0,
    ) -> None:
        self.name = name
        self.category = category
        self.min_value = min_value
        self.max_value = max_value
        self.significant_bits = significant_bits
        width_match = re.search(r"\d+", name) if category != OTHER else None
        self.bits = 8 if width_match is None else int(width_match[0])
        # Rare numeric dtypes, such as complex32, have category OTHER but support arithmetic.
        self.is_numeric = category != OTHER or bool(re.match(r"(float|complex|u?int)[1-9]", name))

    def get_itemsize(self) -> int:
        """Return the size of one element in bytes, or 1 for a dtype of category OTHER."""
        return self.bits // 8 or 1

    def is_extension_dtype(self) -> bool:
        """Return whether this dtype is bfloat16 or a narrower float type.

        NumPy supports these dtypes only through the ml_dtypes package.
        """
        return (self.category == FLOAT and self.significant_bits <= 8) or self is FLOAT4_PAIRS

    def is_inexact(self) -> bool:
        return self.category == FLOAT or self.category == COMPLEX

    def can_hold_range(self, source: "DType") -> bool:
        """Return whether this dtype covers the range of the dtype `source`.

        A cast from `source` may still lose floating-point precision.
        """
        return bool(
            source.category <= self.category
            and self.min_value <= source.min_value
            and source.max_value <= self.max_value
        )

    def validate_number(self, number: Scalar) -> Scalar:
        """Convert `number` to a Python bool, int, float or complex, to match this dtype.

        Raise LeafError if `number` is out of range, or if rounding would change it by 1 or more.
        """
        value = self.validate_range(number)
        bits = self.significant_bits
        if type(value) is float and bits <= 24 and FLOAT32_MAX_EXACT_INT < abs(value) < 1 << 63:
            # Accept a number with at most three significant digits, such as the sentinel -1e12.
            # In any other number, such as a Unix time, every digit may matter.
            spacing = 1 << (int(abs(value)).bit_length() - bits)
            if abs(math.remainder(value, spacing)) >= 1 and float(f"{value:.3g}") != value:
                raise LeafError(
                    f"{number} would lose integer precision in {self.name}; use float64"
                )
        return value

    def validate_range(self, number: Scalar) -> Scalar:
        """Check only the range of `number`, and convert it to the Python type of a numeric dtype.

        Raise LeafError if `number` is out of range, or has a fraction or an imaginary part that
        this dtype cannot represent. Loss of floating-point precision is not an error.
        """
        category = self.category
        if category == OTHER:
            return number
        if category == COMPLEX:
            if self._is_in_float_range(number.real) and self._is_in_float_range(number.imag):
                return complex(number)
        elif not isinstance(number, complex):
            if category == FLOAT:
                if self._is_in_float_range(number):
                    return float(number)
            elif self.min_value <= number <= self.max_value and number == int(number):
                return bool(number) if category == BOOL else int(number)
        raise LeafError(f"{format_value(number)} does not fit in {self.name}")

    def _is_in_float_range(self, number: Scalar) -> bool:
        """Return whether `number` is in this dtype's range, or is NaN or infinite."""
        magnitude = abs(number)
        return bool(not magnitude > self.max_value or magnitude == math.inf)


def _build_dtype_table() -> dict[str, DType]:
    dtypes = [DType("bool", BOOL, 0, 1, 1)]
    for bits in (2, 4, 8, 16, 32, 64):
        half_range = 1 << (bits - 1)
        dtypes.append(DType(f"int{bits}", INTEGER, -half_range, half_range - 1, bits - 1))
        dtypes.append(DType(f"uint{bits}", INTEGER, 0, 2 * half_range - 1, bits))
    float32_max, float64_max = 3.4028234663852886e38, sys.float_info.max
    for name, max_value, significant_bits in (
        ("float4_e2m1fn", 6.0, 2),
        ("float6_e2m3fn", 7.5, 4),
        ("float6_e3m2fn", 28.0, 3),
        ("float8_e3m4", 15.5, 5),
        ("float8_e4m3", 240.0, 4),
        ("float8_e4m3b11fnuz", 30.0, 4),
        ("float8_e4m3fn", 448.0, 4),
        ("float8_e4m3fnuz", 240.0, 4),
        ("float8_e5m2", 57344.0, 3),
        ("float8_e5m2fnuz", 57344.0, 3),
        ("bfloat16", 3.3895313892515355e38, 8),
        ("float16", 65504.0, 11),
        ("float32", float32_max, 24),
        ("float64", float64_max, 53),
        ("float128", math.inf, 64),
    ):
        dtypes.append(DType(name, FLOAT, -max_value, max_value, significant_bits))
    # This dtype represents only powers of two.
    dtypes.append(DType("float8_e8m0fnu", FLOAT, 2.0**-127, 2.0**127, 1))
    dtypes.append(DType("float4_e2m1fn_x2", OTHER))
    dtypes.append(DType("complex64", COMPLEX, -float32_max, float32_max, 24))
    dtypes.append(DType("complex128", COMPLEX, -float64_max, float64_max, 53))
    dtypes.append(DType("complex256", COMPLEX, -math.inf, math.inf, 64))
    return {dtype.name: dtype for dtype in dtypes}


DTYPES: Final = _build_dtype_table()
# torch's float4 dtype packs two numbers into each element.
FLOAT4_PAIRS: Final = DTYPES["float4_e2m1fn_x2"]


def is_positive_zero(number: Scalar) -> bool:
    """Return whether `number` is zero with all bits clear. The result is False for -0.0."""
    if type(number) is int:
        return number == 0
    return bool(number == 0 and math.copysign(1.0, number.real) > 0)


def get_dtype_by_name(name: str) -> DType:
    """Return the `DType` for `name`. An unknown name gives a new `DType` of category OTHER."""
    return DTYPES.get(name) or DType(name, OTHER)


def get_dtype_name(dtype: NativeDType) -> str:
    """Return the name of a library's dtype: "float32" for `torch.float32` and `np.dtype(">f4")`."""
    return str(getattr(dtype, "name", dtype)).rpartition(".")[2]
