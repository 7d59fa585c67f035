"""Formats a tree as text and as HTML. Array values are read only from 0-d arrays."""

import html
from dataclasses import dataclass, field
from typing import Any

from ..backends.base import Backend
from ..backends.registry import get_backend
from ..core.flatten import check_tree_limits
from ..core.kinds import get_node_kind, unpack_if_packed
from ..core.markers import Static
from ..core.nodes import LEAF_KIND, NodeChildren
from ..engine.roles import is_array_literal
from ..paths import format_value

_MAX_CHILDREN = 100
_MAX_LINES = 2000


@dataclass
class _Line:
    """The output line for one node or leaf, with the lines of its children."""

    key: str
    text: str
    children: list["_Line"] = field(default_factory=list)


class FormattedTree(str):
    """A string that displays without quotes at a prompt, and as collapsible HTML in a notebook."""

    _root: _Line

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        content = _render_html(self._root, 0)
        return f'<div style="font-family:monospace;line-height:1.5">{content}</div>'


def show(tree: Any) -> FormattedTree:
    """Format a tree for display, with each array's dtype, shape, library, device and size.

    A 0-d array also shows its value. The result is a string, so a script must print it. The output
    is limited to 100 children per container, and to about 2,000 lines in total.

    >>> lw.show({"x": np.zeros((4, 3), "float32"), "meta": ("run", None)})
    dict
    ├── x: float32[4, 3] numpy cpu 48 B
    └── meta: tuple
        ├── 0: 'run'
        └── 1: None
    """
    check_tree_limits(tree)
    root = _LineBuilder().build_line("", tree)
    formatted = FormattedTree("\n".join(_render_text(root, "", "")))
    formatted._root = root
    return formatted


class _LineBuilder:
    """Converts a tree to `_Line` objects, and counts them to enforce `_MAX_LINES`."""

    def __init__(self) -> None:
        self.line_count = 0

    def build_line(self, key: str, tree: Any) -> _Line:
        self.line_count += 1
        tree = unpack_if_packed(tree)
        kind = get_node_kind(tree)
        if isinstance(tree, Static):
            return _Line(key, f"Static({_format_leaf(tree.value)})")
        if kind is LEAF_KIND or tree is None or is_array_literal(tree):
            return _Line(key, _format_leaf(tree))
        expanded = NodeChildren(kind, tree)
        keys = expanded.node.get_keys()
        children = dict(zip(keys, expanded.children, strict=False)) if keys else {}
        line = _Line(key, type(tree).__name__ + ("" if expanded.children else " (empty)"))
        for index, name in enumerate(expanded.node.layout.inserted_keys or keys):
            if index == _MAX_CHILDREN or self.line_count >= _MAX_LINES:
                line.children.append(_Line("", f"... {len(keys) - index:,} more"))
                break
            is_printable = isinstance(name, str) and name.isprintable() and name != ""
            label = name if is_printable else format_value(name)
            line.children.append(self.build_line(label, children[name]))
        return line


def _format_leaf(leaf: Any) -> str:
    backend = get_backend(leaf)
    if backend is None:
        return format_value(leaf) + (
            f" ({len(leaf):,} items)" if isinstance(leaf, list) and len(leaf) > 8 else ""
        )
    shape = ", ".join(map(str, leaf.shape))
    parts = (backend.name, str(backend.get_device(leaf)), _format_bytes(backend.get_nbytes(leaf)))
    summary = f"{backend.get_dtype(leaf).name}[{shape}] {' '.join(filter(None, parts))}"
    value = _format_scalar(backend, leaf) if leaf.ndim == 0 else ""
    return f"{summary} = {value}" if value else summary


def _format_scalar(backend: Backend, array: Any) -> str:
    """Return the value of the numeric 0-d `array` as text.

    Return an empty string if this process cannot read the value.
    """
    if not backend.is_numeric(array):
        return ""
    try:
        if not backend.is_concrete(array):
            return ""
        return str(array if backend.supports_objects else backend.transfer.to_builtin_numpy(array))
    except (RuntimeError, ValueError):
        # Reading a JAX array whose buffer was donated raises an exception. Omit the value, so that
        # printing never fails.
        return ""


def _format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def _render_text(line: _Line, branch: str, indent: str) -> list[str]:
    lines = [f"{branch}{line.key}: {line.text}" if line.key else branch + line.text]
    for child in line.children:
        is_last = child is line.children[-1]
        lines += _render_text(
            child,
            indent + ("└── " if is_last else "├── "),
            indent + ("    " if is_last else "│   "),
        )
    return lines


def _render_html(line: _Line, level: int) -> str:
    key = f"<b>{html.escape(line.key)}</b>: " if line.key else ""
    label = f'{key}<span style="opacity:.75">{html.escape(line.text)}</span>'
    if not line.children:
        return f'<div style="padding-left:1.05em">{label}</div>'
    children = "".join([_render_html(child, level + 1) for child in line.children])
    return (
        f"<details{' open' * (level < 2)}><summary>{label}</summary>"
        '<div style="margin-left:.3em;padding-left:1em;border-left:1px solid #8886">'
        f"{children}</div></details>"
    )
