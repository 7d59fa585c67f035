"""The strings that name dtypes in checkpoint metadata and in buffer files.

Both formats encode string and datetime dtypes as NumPy type strings, such as "<U3". The codes for
numeric dtypes differ: a checkpoint has "<c16" where a buffer file has "complex128". Released
versions write both formats, so neither set of codes can change. The codes that safetensors defines
are in `io/header.py`.
"""

import re
from typing import Any, Final

import numpy as np

from ..paths import format_value
from .dtypes import DTYPES, OTHER, DType, get_dtype_by_name, get_dtype_name
from .numpy.backend import get_storage_dtype, to_numpy_dtype

_NUMPY_TYPE_STRING: Final = re.compile(r"[<>|](O|[biufcUSMm]\d{1,9}(\[\w{1,8}\])?)")
_ML_DTYPE_NAME: Final = re.compile(r"bfloat16|u?int[124]|float[468]_e\d[a-z0-9]{2,9}")
# A buffer file excludes long doubles, whose layout depends on the machine, and sub-byte dtypes.
_BUFFER_DTYPE_NAMES: Final = {name for name, dtype in DTYPES.items() if dtype.bits >= 8} - {
    "float128",
    "complex256",
}
_BUFFER_TYPE_STRING: Final = r"<U[1-9]\d{0,8}|\|S[1-9]\d{0,8}|<[Mm]8(\[\w{1,12}\])?"


def to_dtype_code(dtype: Any) -> str | None:
    """Return the string that identifies `dtype` in a checkpoint, such as "<U3" or "int4".

    Return None if no string identifies `dtype` completely, as for a structured dtype.
    """
    if _ML_DTYPE_NAME.fullmatch(dtype.name):
        return str(dtype.name)
    is_user_defined = dtype.isbuiltin == 2
    return (
        None if is_user_defined or not _NUMPY_TYPE_STRING.fullmatch(dtype.str) else str(dtype.str)
    )


def from_dtype_code(code: Any) -> Any:
    """Return the NumPy dtype for `code`, a dtype code from a checkpoint file.

    Raise ValueError if `code` is unknown.
    """
    if _ML_DTYPE_NAME.fullmatch(code):
        return to_numpy_dtype(get_dtype_by_name(code))
    if not _NUMPY_TYPE_STRING.fullmatch(code):
        raise ValueError(f"unknown dtype code {format_value(code)}")
    return np.dtype(code)


def to_buffer_dtype_code(dtype: DType, storage_dtype: Any) -> str | None:
    """Return the code for `dtype` in a `Buffer` file, or None if `dtype` is unsupported.

    `storage_dtype` is the NumPy dtype in which the buffer stores the values.
    """
    code = str(storage_dtype.str) if dtype.category == OTHER else dtype.name
    return code if _is_buffer_dtype_code(code) else None


def from_buffer_dtype_code(code: Any) -> tuple[DType, Any]:
    """Return the dtype and the NumPy storage dtype for `code`, a dtype code from a `Buffer` file.

    Raise ValueError if `code` is unknown.
    """
    if not _is_buffer_dtype_code(code):
        raise ValueError(f"unknown dtype code {format_value(code)}")
    if code in DTYPES:
        return DTYPES[code], get_storage_dtype(DTYPES[code])
    storage_dtype = np.dtype(code)
    return get_dtype_by_name(get_dtype_name(storage_dtype)), storage_dtype


def _is_buffer_dtype_code(code: str) -> bool:
    return code in _BUFFER_DTYPE_NAMES or re.fullmatch(_BUFFER_TYPE_STRING, code) is not None
