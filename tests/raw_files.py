"""Reading and writing raw safetensors files, without the safetensors package."""

import json


def write_zero_filled_file(file, header, size=0):
    """Write `header` to `file`, followed by `size` zero bytes.

    The zero bytes are a sparse region of the file, so they use no disk space.
    """
    text = json.dumps(header).encode()
    with file.open("wb") as output:
        output.write(len(text).to_bytes(8, "little") + text)
        output.truncate(8 + len(text) + size)


def write_raw_safetensors_file(file, arrays, metadata=None):
    """Write `arrays` to the safetensors `file`. By default, the file has no leafwise metadata."""
    header, data = {"__metadata__": metadata}, b""
    for name, array in arrays.items():
        code = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    write_zero_filled_file(file, header)
    file.write_bytes(file.read_bytes() + data)


def read_header(file):
    contents = file.read_bytes()
    return json.loads(contents[8 : 8 + int.from_bytes(contents[:8], "little")])


def rewrite_header(file, header):
    contents, text = file.read_bytes(), json.dumps(header).encode()
    data = contents[8 + int.from_bytes(contents[:8], "little") :]
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)
