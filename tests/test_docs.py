"""Runs the examples in the docstrings."""

import collections
import doctest
import inspect

import numpy as np
import pytest

import leafwise as lw

NAMES = {"lw": lw, "np": np, "collections": collections}
PUBLIC = {name: getattr(lw, name) for name in lw.__all__ if name != "COMPILED"}


def run_doctest(test):
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    assert runner.run(test).failed == 0


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_examples_pass(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public = PUBLIC[name]
    assert inspect.getdoc(public)
    if inspect.isfunction(public):
        assert ">>>" in public.__doc__
    for test in doctest.DocTestFinder().find(public, name, globs=NAMES):
        run_doctest(test)
