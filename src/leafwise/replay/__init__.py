"""`Buffer`, a replay buffer that stores rows in memory or in a file.

`buffer` has the public class. `ring` and `file_ring` track which rows are stored, `schema` and
`fields` validate rows, `records` holds their bytes, and `samplers` selects the rows of a read.
`header`, `layout`, `structure_codec` and `checksums` implement the file format.
"""
