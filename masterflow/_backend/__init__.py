"""From a graph to machine code.

Start at `choice`, which picks one of two kernels. `kernel` holds what they share.

- `lane_kernel` moves eight members at once. It is made of `stages` and `tiles`.
- `loop_kernel` moves one member with long arrays. Its graph goes through `lowering`, `fusion` and
  `passes`. Each pass becomes loops in `loop_plan` and `nests`, or calls `row_operations`.

Both are written with `jit`, draw from `streams`, and compute with `vector_maths`.
"""
