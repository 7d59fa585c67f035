"""Smoke test for a clean install with only NumPy: `main_job.py compiled|interpreted`."""

import importlib.util
import inspect
import pydoc
import sys

import numpy as np

import leafwise as lw

assert not any(map(importlib.util.find_spec, ("torch", "jax", "mlx")))
assert sys.argv[1] == ("compiled" if lw.COMPILED else "interpreted")
steps = [{"obs": {"x": np.full(3, index)}, "reward": index / 2} for index in range(7)]
chunks = lw.chunk(lw.stack(steps), 3)
assert lw.equal([step for chunk in chunks for step in lw.unstack(chunk)], steps)
lw.save(chunks, "chunks.safetensors")
assert lw.equal(lw.load("chunks.safetensors"), chunks)
for name in filter(str.islower, lw.__all__):
    function, help_text = getattr(lw, name), pydoc.plain(pydoc.render_doc(getattr(lw, name)))
    assert f"{name}(" in help_text, name
    assert all(parameter in help_text for parameter in inspect.signature(function).parameters), name
    assert function.__doc__.splitlines()[0] in help_text, name
print(f"{sys.argv[1]}: ok")
