/* A function at fixed sizes, for C to call from any thread and without the GIL. */
#pragma once

/* gorgo/extend/c_entry.py lists these too. A status above 0 means that an index was out of range,
   and is the number under which the entry point has recorded where. */
enum { ENTRY_OK = 0, ENTRY_BAD_POINTER = -1, ENTRY_NO_MEMORY = -2, ENTRY_BAD_SIZES = -3 };

/* `context` is an entry point's. The arrays are C-ordered and aligned, and no output overlaps any
   other array. An adapter to another signature calls this, with the context as its user data. */
int entry_call(void *context, const void *const *inputs, void *const *outputs);
