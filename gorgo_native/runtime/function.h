/* What the parts of the runtime that talk to Python share. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "tape.h"

#ifdef Py_GIL_DISABLED
#define HAS_GIL 0
#else
#define HAS_GIL 1
#endif
#ifndef Py_BEGIN_CRITICAL_SECTION /* before Python 3.13, the GIL does their job */
#define Py_BEGIN_CRITICAL_SECTION(object) {
#define Py_END_CRITICAL_SECTION() }
#endif

/* An argument or a result is a run of words: these, and then a register for each size. An
   argument's size is bound to its register if the word is negative (~register), else compared. */
enum { PORT_TYPE, PORT_ADDRESS, PORT_NDIM, PORT_SIZES };

typedef union {
    _Alignas(16) char bytes[16];
    f32 single;
    f64 real;
    i64 whole;
} Scalar;

/* What one call needs for itself. Frames are kept, so a steady call allocates only its results. */
typedef struct Frame {
    Machine machine;
    struct Frame *next;
    struct Function *function;
    PyThreadState *thread; /* set while the GIL is released */
    i64 poll_at;           /* when to look for signals next, or 0 until a call's first poll */
    int sized;
    PyObject **held; /* the arguments, and then the results */
    Scalar *scalars; /* likewise */
} Frame;

typedef struct Function {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *host, *names, *claims, *claim, *container;
    Py_buffer layout, code, operands, registers, ports;
    Tape tape; /* a view of those buffers */
    Py_ssize_t inputs, outputs;
    Frame *idle;
    int idle_count, updates;
    atomic_int until_warm; /* successful calls left before the host is told, or 0 */
} Function;

extern PyTypeObject FunctionType, EntryType;

/* module.c. These raise an exception and return -1. */
int raise_bad_index(Function *self, int instruction, GgFault fault);
int raise_no_memory(i64 bytes);

/* gil.c */
void release_gil(Frame *frame);
void regain_gil(Frame *frame);
int poll_signals(Machine *machine);
int call_host(Machine *machine, int number);
