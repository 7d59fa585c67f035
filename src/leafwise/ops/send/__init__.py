"""The implementation of `sendable`, which applies the senders in `ipc` to a tree."""
