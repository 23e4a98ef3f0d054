"""The Triton kernels.

They are row-invariant for the reasons that the CPU's are: tiles and the order of every sum are fixed by the weights'
shape or by absolute position, never by the batch. Nothing is autotuned, and no float is summed with atomics.

`tl.sum` adds in the order of its tile's layout, which Triton picks from what it knows of the alignment of each load and
store. So a kernel that sums what it loads is not specialized on a stride or an address that depends on the drafts
or the ranks.

A parameter named after a field of a group in backends/ops/ is that tensor. `NAME_stride` is its first stride, and
`NAME_slice_stride` its second.
"""
