"""Transfer of arrays between processes, without a new shared-memory file for each array.

A small array is pickled as bytes in the message. A large array is allocated in a segment of shared
memory, which the sender and the receiver each map once. The segment is reused when neither process
references its contents.
"""
