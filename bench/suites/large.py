"""Operations whose results are tens of megabytes."""

import operator
from functools import partial

import inputs
import leafwise as lw
from baselines import LIBRARIES, NUMPY, TORCH, create_map_baselines
from harness import PLAIN, Cell
from suites.batching import prepare_cat, prepare_stack


def create_images(*batch_shape):
    """Return a dict of two image arrays, which total 0.8 MB per row."""
    return {
        "frames": inputs.create_random_floats(*batch_shape, 3, 224, 224),
        "depth": inputs.create_random_floats(*batch_shape, 224, 224),
    }


def create_weights(*batch_shape):
    """Return a dict with one large array. `batch_shape` defaults to `(4,)`, which gives 26 MB."""
    return {"w": inputs.create_random_floats(*batch_shape or [4], 1600, 1000)}


def prepare_index(library):
    tree, rows = (
        library.convert_tree(create_images(128)),
        library.from_numpy(inputs.RNG.permutation(128)[:64]),
    )
    return {PLAIN: partial(lw.getitem, tree, rows)} | create_map_baselines(
        operator.itemgetter(rows), tree
    )


def prepare_stack_with_out(library, create_tree, count):
    trees = [library.convert_tree(create_tree()) for _ in range(count)]
    out, stacked = lw.stack(trees), lw.stack(trees)

    def copy_array_into(target, source):
        target[...] = source
        return target

    return {
        PLAIN: partial(lw.stack, trees, out=out),
        "a plain copy": create_map_baselines(copy_array_into, lw.copy(out), stacked)["optree"],
    }


def create_cells():
    for library in LIBRARIES:
        for name, factory in {
            "stack: 4 x 26 MB": partial(prepare_stack, library, create_weights, 4),
            "cat: 4 x 26 MB": partial(prepare_cat, library, create_weights, 4),
            "stack: 64 x 0.8 MB": partial(prepare_stack, library, create_images, 64),
            "cat: 16 x 3.2 MB": partial(prepare_cat, library, create_images, 16),
            "index: 64 x 0.8 MB": partial(prepare_index, library),
        }.items():
            yield Cell(f"large, {library.name}", name, factory, library.wait)
    for library in (TORCH, NUMPY):
        for name, create_tree, count in (
            ("4 x 26 MB", create_weights, 4),
            ("64 x 0.8 MB", create_images, 64),
        ):
            prepare = partial(prepare_stack_with_out, library, create_tree, count)
            yield Cell("large, with out=", f"stack: {name}, {library.name}", prepare)
        # glibc reuses freed blocks smaller than 32 MB, so allocating these results causes no page
        # faults in any implementation.
        prepare = partial(prepare_stack, library, create_images, 16)
        yield Cell("large, memory reused", f"stack: 16 x 0.8 MB, {library.name}", prepare)
