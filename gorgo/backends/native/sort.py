"""The native sort: a stable merge sort, O(n log n) whatever the data."""

from __future__ import annotations

from gorgo.backends.registry import kernel
from gorgo.loopir.extern_kernel import ExternKernel
from gorgo.ops.sort_family import ArgSort

ENTRY_BYTES = 16

# Values travel with their indices, so that merging reads memory in order. NaNs go straight to the
# end of the result, which leaves a plain comparison for the rest.
MERGE_SORT = """
enum { RUN = 8 };
typedef struct { T value; i64 index; } Entry;
Entry *from = scratch, *to = from + n;
i64 count = 0;
for (i64 i = 0; i < n; i++) {
    T value = x0[i];
    if (value != value)
        continue;
    i64 at = count++;
    for (; at % RUN && value < from[at - 1].value; at--)
        from[at] = from[at - 1];
    from[at] = (Entry){value, i};
}
for (i64 width = RUN; width < count; width *= 2) {
    for (i64 start = 0; start < count; start += 2 * width) {
        i64 middle = start + width < count ? start + width : count;
        i64 end = middle + width < count ? middle + width : count;
        i64 left = start, right = middle, out = start;
        while (left < middle && right < end) {
            i64 crosses = from[right].value < from[left].value;
            to[out++] = from[crosses ? right : left];
            right += crosses;
            left += 1 - crosses;
        }
        while (left < middle)
            to[out++] = from[left++];
        while (right < end)
            to[out++] = from[right++];
    }
    Entry *spare = from;
    from = to;
    to = spare;
}
for (i64 i = 0; i < count; i++)
    y0[i] = from[i].index;
for (i64 i = 0; count < n; i++)
    if (x0[i] != x0[i])
        y0[count++] = i;
"""


@kernel(ArgSort, "native")
def merge_sort(node: ArgSort) -> ExternKernel:
    """Sort each row on its own."""
    n = node.shape[-1]
    return ExternKernel(
        MERGE_SORT, batch=node.ndim - 1, sizes={"n": n}, scratch=2 * ENTRY_BYTES * n, work=64 * n
    )
