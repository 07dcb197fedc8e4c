/* Arithmetic on named sizes, for the runtime and for exported code. It follows base.h. */
#pragma once

GG_INLINE i64 gg_floor_quotient(i64 top, i64 bottom) {
    if (bottom == 0 || bottom == -1)
        return (i64)((u64)top * (u64)bottom);
    return top / bottom - (top % bottom != 0 && (top < 0) != (bottom < 0));
}

GG_INLINE i64 gg_floor_root(i64 square) {
    i64 root = 0;
    for (i64 bit = (i64)1 << 31; bit; bit >>= 1)
        root += root + bit <= square / (root + bit) ? bit : 0;
    return root;
}
