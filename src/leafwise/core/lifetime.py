"""Safe replacement of an attribute of a compiled object that several threads share."""


def keep_alive(value: object) -> None:
    """Keep `value` referenced until this call.

    Call this function with an attribute's old value, after assigning the attribute's new value.

    mypyc releases an attribute's old value before it stores the new value. If the destructor
    releases the GIL (`mmap`, JAX arrays, `__del__`), another thread or a forked child reads a
    dangling pointer. A local variable is not enough, since mypyc releases a local after its last
    use.
    """
