/* A function exported by gorgo $version. Build it as C, with gcc or clang, and link with -lm:

       cc -O2$flags -c $name.c

   It allocates nothing and keeps no state. Threads may call it at once, each with a workspace and
   outputs of its own. */
#ifndef GORGO_EXPORT_${name}_H
#define GORGO_EXPORT_${name}_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
$complex
#ifdef __cplusplus
extern "C" {
#endif

/* What $name returns. After a failure, the outputs hold nothing of use. */
enum {
    ${name}_ok = 0,
    ${name}_bad_index = 1, /* an index or a label is out of range */
    ${name}_bad_sizes = 2, /* a dimension is negative, or too small or large for this function */
    ${name}_null_pointer = 3 /* the workspace, or an array that is not empty, is null */
};

/* The bytes of workspace that a call with these dimensions needs. It is 0 only for bad sizes. */
$measure;

/* Computes the outputs from the inputs.

$parameters

   Arrays are C-ordered, and a scalar is an array of one element. Outputs must overlap nothing else.
   The workspace may have any alignment and any contents, and may be used again. */
$run;

#ifdef __cplusplus
}
#endif

#endif
