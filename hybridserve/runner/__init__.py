"""Runs one step on the devices.

On the host, a `ScheduledBatch` (`batch`) goes to the `Executor`, which packs it (`packing`) and has the
`ModelRunner` launch programs on the arrays in `state`. `program_table` lists those programs, and `compiler`
compiles them, on `background`'s threads. Their functions are in `programs`, `sampling`, `images` and
`portable`.
"""
