"""Resolves the internal names in pickles that earlier releases wrote.

New pickles refer only to names in the `leafwise` namespace, so this table does not grow when a
module moves.
"""

import sys
from types import ModuleType

from .containers.packed import Packed
from .core.structure import Structure
from .packed.layout import unpickle_layout

_RELEASED_NAMES = {
    ("leafwise.containers.packed", "_unpickled"): Packed._from_state,
    ("leafwise.core.structure", "Structure"): Structure,
    ("leafwise.engine.packing", "unpickle_packing"): unpickle_layout,
    ("leafwise.loops.packing", "unpickle_packing"): unpickle_layout,
}

for (_module, _name), _value in _RELEASED_NAMES.items():
    setattr(sys.modules.setdefault(_module, ModuleType(_module)), _name, _value)
