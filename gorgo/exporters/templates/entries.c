/* What the JavaScript calls. It lays out the arrays itself, from the start of the heap. */

extern char __heap_base;

/* A checksum of the script's description, since a browser may have cached only one of the files. */
__attribute__((export_name("stamp"))) i32 gg_export_stamp(void) { return GG_STAMP; }

__attribute__((export_name("heap"))) void *gg_export_heap(void) { return &__heap_base; }

__attribute__((export_name("workspace"))) size_t gg_export_workspace(const i64 *dimensions) {
    return gg_workspace(dimensions);
}

__attribute__((export_name("run"))) int
gg_export_run(const i64 *dimensions, const void *const *arrays, void *workspace) {
    return gg_run(dimensions, arrays, workspace);
}
