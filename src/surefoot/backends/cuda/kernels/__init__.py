"""The Triton kernels.

They are row-invariant for the reasons that the CPU's are: tiles and the order of every sum are fixed by the weights'
shape or by absolute position, never by the batch. Nothing is autotuned, and no float is summed with atomics.

A parameter named after a field of a group in backends/ops/ is that tensor. `NAME_stride` is its first stride, and
`NAME_slice_stride` its second.
"""
