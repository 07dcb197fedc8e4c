/* A tape as a Python callable. One call checks the arguments, binds the sizes, allocates the
   results and runs the tape. Whatever is unusual goes to the host, a Python object described in
   gorgo_native/machine.py. */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "pool.h"
#include "tape.h"

#define CYCLES_WITH_GIL 30000 /* a shorter call would lose more to the GIL than others could gain */
#define POLL_NS 20000000
#define MAX_IDLE_FRAMES 4
#define LARGE_BYTES (1 << 20)

/* The fields of machine.Layout, in order. */
typedef struct {
    i32 sizing, placing, running; /* where each part of the code starts */
    i32 arena, arena_bytes, scratch_bytes, cycles; /* registers */
    i32 threads, calls_host, commit_at, warm_after;
} Layout;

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
    i64 polled_at, capacity;
    int sized;
    PyObject **held; /* the arguments, and then the results */
    Scalar *scalars; /* likewise */
} Frame;

typedef struct Function {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *host, *names, *claims, *claim, *container;
    Py_buffer layout, code, operands, registers, ports;
    Py_ssize_t inputs, outputs;
    Frame *idle;
    int idle_count, updates;
    int until_warm; /* successful calls left before the host is told, or 0 */
} Function;

static PyArray_Descr *descriptors[NPY_NTYPES_LEGACY];
static PyObject *thread_attribute;

static const Layout *layout_of(const Function *self) { return self->layout.buf; }

/* A fork must not copy Params that are half updated, so it waits for the calls that update some and
   run without the GIL. They count as stopped while they poll or call the host, which they never do
   after their first write; and none can go on, since the thread that forks has the GIL. */

static atomic_int updating;

static void await_updates(void) {
    while (atomic_load(&updating))
        nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
}

static void release_gil(Frame *frame) {
    if (frame->function->updates)
        atomic_fetch_add(&updating, 1);
    frame->thread = PyEval_SaveThread();
}

static void regain_gil(Frame *frame) {
    if (frame->function->updates)
        atomic_fetch_sub(&updating, 1);
    PyEval_RestoreThread(frame->thread);
    frame->thread = NULL;
}

/* Calls of the host, from a thread that may have released the GIL. */

static int with_gil(Frame *frame, int (*action)(Frame *, int), int number) {
    if (!frame->thread)
        return action(frame, number);
    regain_gil(frame);
    int status = action(frame, number);
    release_gil(frame);
    return status;
}

static int check_signals(Frame *frame, int number) {
    return (void)frame, (void)number, PyErr_CheckSignals() ? GG_RAISED : GG_DONE;
}

static int poll_signals(void *argument) {
    Frame *frame = argument;
    if (!frame->thread) /* a short call has no claim, so it must let no Python run */
        return GG_DONE;
    if (frame->machine.committed)
        return GG_DONE;
    i64 now = now_ns();
    if (now - frame->polled_at < POLL_NS)
        return GG_DONE;
    frame->polled_at = now;
    return with_gil(frame, check_signals, 0);
}

static int run_in_python(Frame *frame, int number) {
    PyObject *done = PyObject_CallMethod(frame->function->host, "run", "iy#", number,
                                         frame->machine.registers, frame->function->registers.len);
    Py_XDECREF(done);
    return done ? GG_DONE : GG_RAISED;
}

static int call_host(Machine *machine, int number) {
    return with_gil((Frame *)machine, run_in_python, number);
}

/* Frames. They are taken and given back under the GIL. */

static void free_frame(Frame *frame) {
    free(frame->machine.scratch);
    free(frame->machine.registers);
    free(frame->held);
    free(frame->scalars);
    free(frame);
}

static Frame *take_frame(Function *self) {
    Frame *frame = self->idle;
    if (frame) {
        self->idle = frame->next, self->idle_count--;
        return frame;
    }
    size_t ports = (size_t)(self->inputs + self->outputs + 1);
    if (!(frame = calloc(1, sizeof *frame)))
        return (Frame *)PyErr_NoMemory();
    i64 *registers = malloc((size_t)self->registers.len);
    frame->machine = (Machine){.code = self->code.buf, .operands = self->operands.buf,
                               .registers = registers, .threads = layout_of(self)->threads,
                               .host = call_host, .commit_at = layout_of(self)->commit_at};
    frame->function = self;
    frame->held = calloc(ports, sizeof *frame->held);
    frame->scalars = calloc(ports, sizeof *frame->scalars);
    if (!registers || !frame->held || !frame->scalars)
        return free_frame(frame), (Frame *)PyErr_NoMemory();
    memcpy(registers, self->registers.buf, (size_t)self->registers.len);
    registers[GG_POLL] = (intptr_t)poll_signals, registers[GG_POLL_ARGUMENT] = (intptr_t)frame;
    return frame;
}

static void give_back(Function *self, Frame *frame) {
    for (Py_ssize_t i = 0; i < self->inputs + self->outputs; i++)
        Py_CLEAR(frame->held[i]);
    if (self->idle_count == MAX_IDLE_FRAMES)
        return free_frame(frame);
    frame->next = self->idle, self->idle = frame, self->idle_count++;
}

/* The steps of a call. Each returns 0, or -1 with an exception set. */

static int raise_from(PyObject *returned) {
    if (returned)
        PyErr_SetString(PyExc_SystemError, "gorgo's host did not explain a failure");
    Py_XDECREF(returned);
    return -1;
}

static PyObject *tuple_of(PyObject *const *items, Py_ssize_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; i++)
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(items[i]));
    return tuple;
}

static int reject_shapes(Function *self, Frame *frame) {
    PyObject *given = tuple_of(frame->held, self->inputs);
    return raise_from(given ? PyObject_CallMethod(self->host, "reject", "(N)", given) : NULL);
}

/* Puts the arguments in the order of the inputs. */
static int gather(Function *self, Frame *frame, PyObject *const *args, Py_ssize_t count,
                  PyObject *keywords) {
    Py_ssize_t named = keywords ? PyTuple_GET_SIZE(keywords) : 0;
    int fits = count + named == self->inputs;
    for (Py_ssize_t i = 0; fits && i < self->inputs; i++) {
        Py_ssize_t place = i;
        if (i >= count) {
            PyObject *known = PyDict_GetItem(self->names, PyTuple_GET_ITEM(keywords, i - count));
            place = known ? PyLong_AsSsize_t(known) : -1;
        }
        if ((fits = place >= 0 && !frame->held[place]))
            frame->held[place] = Py_NewRef(args[i]);
    }
    if (fits)
        return 0;
    return raise_from(PyObject_CallMethod(self->host, "reject_call", "NO",
                                          tuple_of(args, count + named), keywords ? keywords : Py_None));
}

static int is_ready(PyObject *value, int type) {
    PyArrayObject *array = (PyArrayObject *)value;
    return PyArray_CheckExact(value) && PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY_RO) &&
           (PyArray_DESCR(array) == descriptors[type] ||
            PyArray_EquivTypes(PyArray_DESCR(array), descriptors[type]));
}

/* Whether a value is a number that needs no check to take this type; if so, it is converted. */
static int read_scalar(PyObject *value, int type, Scalar *scalar) {
    const int is_real = type == NPY_DOUBLE || type == NPY_FLOAT;
    if (is_real && PyFloat_Check(value)) {
        const f64 real = PyFloat_AS_DOUBLE(value);
        *scalar = type == NPY_DOUBLE ? (Scalar){.real = real} : (Scalar){.single = (f32)real};
        return 1;
    }
    if (Py_IS_TYPE(value, descriptors[type]->typeobj))
        return PyArray_ScalarAsCtype(value, scalar), 1;
    if (!PyLong_CheckExact(value) || !(is_real || type == NPY_INT64))
        return 0;
    int overflow;
    const i64 whole = PyLong_AsLongLongAndOverflow(value, &overflow);
    *scalar = type == NPY_DOUBLE  ? (Scalar){.real = (f64)whole}
              : type == NPY_FLOAT ? (Scalar){.single = (f32)whole}
                                  : (Scalar){.whole = whole};
    return !overflow;
}

static int bind_arguments(Function *self, Frame *frame, const i32 **ports) {
    i64 *r = frame->machine.registers;
    for (Py_ssize_t i = 0; i < self->inputs; i++) {
        const i32 *port = *ports, type = port[PORT_TYPE], ndim = port[PORT_NDIM];
        PyObject *value = frame->held[i];
        *ports += PORT_SIZES + ndim;
        if (ndim == 0 && read_scalar(value, type, &frame->scalars[i])) {
            r[port[PORT_ADDRESS]] = (intptr_t)&frame->scalars[i];
            continue;
        }
        if (!is_ready(value, type)) {
            if (!(value = PyObject_CallMethod(self->host, "convert", "nO", i, value)))
                return -1;
            Py_SETREF(frame->held[i], value);
            if (!is_ready(value, type))
                return raise_from(Py_NewRef(value));
        }
        PyArrayObject *array = (PyArrayObject *)value;
        if (PyArray_NDIM(array) != ndim)
            return reject_shapes(self, frame);
        for (int axis = 0; axis < ndim; axis++) {
            const i32 size = port[PORT_SIZES + axis];
            if (r[size < 0 ? ~size : size] == PyArray_DIM(array, axis))
                continue;
            if (size >= 0)
                return reject_shapes(self, frame);
            r[~size] = PyArray_DIM(array, axis), frame->sized = 0;
        }
        r[port[PORT_ADDRESS]] = (intptr_t)PyArray_DATA(array);
    }
    return 0;
}

/* Works out every size and address that depends on the named sizes. Scratch precedes the arena. */
static int resize(Function *self, Frame *frame) {
    const Layout *layout = layout_of(self);
    Machine *machine = &frame->machine;
    i64 *r = machine->registers, scratch, needed;
    if (tape_run(machine, layout->sizing) != GG_DONE ||
        __builtin_mul_overflow(r[layout->scratch_bytes], layout->threads, &scratch) ||
        __builtin_add_overflow(scratch, r[layout->arena_bytes], &needed))
        return reject_shapes(self, frame);
    if (needed > frame->capacity || (frame->capacity > 16 * LARGE_BYTES && needed < frame->capacity / 4)) {
        void *memory;
        free(machine->scratch);
        machine->scratch = NULL, frame->capacity = 0;
        if (posix_memalign(&memory, 64, (size_t)needed))
            return PyErr_Format(PyExc_MemoryError, "this call needs %lld bytes of working memory",
                                (long long)needed), -1;
        machine->scratch = memory, frame->capacity = needed;
    }
    machine->scratch_bytes = r[layout->scratch_bytes];
    r[layout->arena] = (intptr_t)(machine->scratch + scratch);
    tape_run(machine, layout->placing);
    frame->sized = 1;
    return 0;
}

static int allocate_results(Function *self, Frame *frame, const i32 *port) {
    i64 *r = frame->machine.registers;
    for (Py_ssize_t i = self->inputs; i < self->inputs + self->outputs; i++) {
        npy_intp shape[NPY_MAXDIMS];
        void *data = &frame->scalars[i];
        npy_intp bytes = PyDataType_ELSIZE(descriptors[port[PORT_TYPE]]);
        for (int axis = 0; axis < port[PORT_NDIM]; axis++) {
            shape[axis] = r[port[PORT_SIZES + axis]];
            if (shape[axis] && __builtin_mul_overflow(bytes, shape[axis], &bytes))
                return reject_shapes(self, frame);
        }
        if (port[PORT_NDIM]) {
            PyArray_Descr *type = (PyArray_Descr *)Py_NewRef(descriptors[port[PORT_TYPE]]);
            frame->held[i] =
                PyArray_NewFromDescr(&PyArray_Type, type, port[PORT_NDIM], shape, NULL, NULL, 0, NULL);
            if (!frame->held[i])
                return -1;
            data = PyArray_DATA((PyArrayObject *)frame->held[i]);
        }
        r[port[PORT_ADDRESS]] = (intptr_t)data;
        port += PORT_SIZES + port[PORT_NDIM];
    }
    return 0;
}

/* Takes a turn with the Params (see gorgo/graph/param_lock.py). The ticket stays null if none is needed. */
static int claim_params(Function *self, int keeps_gil, PyObject **ticket) {
    if (self->claim == Py_None)
        return 0;
    if (PyList_GET_SIZE(self->claims))
        return (*ticket = PyObject_CallMethod(self->claim, "acquire", NULL)) ? 0 : -1;
    if (keeps_gil)
        return 0;
    PyObject *thread = PyLong_FromUnsignedLong(PyThread_get_thread_ident());
    int failed = !thread || PyObject_SetAttr(self->claim, thread_attribute, thread);
    Py_XDECREF(thread);
    if (failed || PyList_Append(self->claims, self->claim))
        return -1;
    *ticket = Py_NewRef(self->claim);
    return 0;
}

static void release_params(Function *self, PyObject *ticket) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(self->claims); i++)
        if (PyList_GET_ITEM(self->claims, i) == ticket) {
            PyList_SetSlice(self->claims, i, i + 1, NULL);
            break;
        }
    Py_DECREF(ticket);
}

static int run(Function *self, Frame *frame, i64 *nanoseconds) {
    const Layout *layout = layout_of(self);
    Machine *machine = &frame->machine;
    const int is_long = machine->registers[layout->cycles] > CYCLES_WITH_GIL;
    PyObject *ticket = NULL;
    if (!nanoseconds && claim_params(self, !is_long && !layout->calls_host, &ticket))
        return -1;
    machine->nanoseconds = nanoseconds;
    if (is_long)
        release_gil(frame);
    int status = tape_run(machine, layout->running);
    if (is_long)
        regain_gil(frame);
    machine->nanoseconds = NULL;
    if (ticket)
        release_params(self, ticket);
    if (status == GG_BAD_INDEX) {
        const GgFault *fault = (const GgFault *)machine->scratch;
        return raise_from(PyObject_CallMethod(self->host, "reject_index", "iLLL", machine->failed_at,
                                              (long long)fault->site, (long long)fault->index,
                                              (long long)fault->length));
    }
    return status == GG_DONE ? 0 : -1;
}

static PyObject *pack(Function *self, Frame *frame, const i32 *port) {
    PyObject **results = frame->held + self->inputs;
    for (Py_ssize_t i = 0; i < self->outputs; i++, port += PORT_SIZES + port[PORT_NDIM])
        if (!results[i] && !(results[i] = PyArray_Scalar(&frame->scalars[self->inputs + i],
                                                         descriptors[port[PORT_TYPE]], NULL)))
            return NULL;
    if (self->container == Py_None)
        return Py_NewRef(results[0]);
    if (self->container == (PyObject *)&PyTuple_Type)
        return tuple_of(results, self->outputs);
    PyObject *list = PyList_New(self->outputs);
    for (Py_ssize_t i = 0; list && i < self->outputs; i++)
        PyList_SET_ITEM(list, i, Py_NewRef(results[i]));
    if (list && self->container != (PyObject *)&PyList_Type)
        Py_SETREF(list, PyObject_CallOneArg(self->container, list));
    return list;
}

static int warm(Function *self) {
    self->until_warm = 0;
    PyObject *done = PyObject_CallMethod(self->host, "warm", NULL);
    Py_XDECREF(done);
    return done ? 0 : -1;
}

static PyObject *call_timed(Function *self, PyObject *const *args, Py_ssize_t count,
                            PyObject *keywords, i64 *nanoseconds) {
    Frame *frame = take_frame(self);
    if (!frame)
        return NULL;
    const i32 *ports = self->ports.buf;
    int failed = gather(self, frame, args, count, keywords) || bind_arguments(self, frame, &ports) ||
                 (!frame->sized && resize(self, frame)) || allocate_results(self, frame, ports) ||
                 run(self, frame, nanoseconds);
    PyObject *result = failed ? NULL : pack(self, frame, ports);
    give_back(self, frame);
    if (GG_UNLIKELY(self->until_warm) && result && !--self->until_warm && warm(self))
        Py_CLEAR(result);
    return result;
}

static PyObject *call(PyObject *self, PyObject *const *args, size_t flags, PyObject *keywords) {
    return call_timed((Function *)self, args, PyVectorcall_NARGS(flags), keywords, NULL);
}

static PyObject *timed(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    Function *function = (Function *)self;
    Py_ssize_t instructions = function->code.len / (Py_ssize_t)sizeof(Instruction);
    i64 *nanoseconds = calloc((size_t)instructions, sizeof *nanoseconds);
    if (!nanoseconds)
        return PyErr_NoMemory();
    PyObject *result = call_timed(function, args, count, NULL, nanoseconds);
    if (result)
        Py_SETREF(result, PyBytes_FromStringAndSize((char *)nanoseconds, instructions * 8));
    free(nanoseconds);
    return result;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Function *self = (Function *)type->tp_alloc(type, 0);
    PyObject *host, *names, *claims, *claim, *container;
    (void)keywords;
    if (!self)
        return NULL;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*nOO!O!OO", &self->layout, &self->code, &self->operands,
                          &self->registers, &self->ports, &self->outputs, &host, &PyDict_Type,
                          &names, &PyList_Type, &claims, &claim, &container))
        return Py_DECREF(self), NULL;
    self->call = call, self->inputs = PyDict_GET_SIZE(names);
    self->until_warm = layout_of(self)->warm_after > 0 ? layout_of(self)->warm_after : 0;
    self->host = Py_NewRef(host), self->names = Py_NewRef(names), self->claims = Py_NewRef(claims);
    self->claim = Py_NewRef(claim), self->container = Py_NewRef(container);
    if (claim != Py_None) {
        PyObject *written = PyObject_GetAttrString(claim, "written");
        self->updates = written ? PyObject_IsTrue(written) : -1;
        Py_XDECREF(written);
        if (self->updates < 0)
            return Py_DECREF(self), NULL;
    }
    return (PyObject *)self;
}

/* A user's op may refer back to its function. Such a cycle holds a dict, which can break it. */
static int traverse(PyObject *object, visitproc visit, void *arg) {
    Function *self = (Function *)object;
    Py_VISIT(self->host);
    Py_VISIT(self->claim);
    Py_VISIT(self->container);
    return 0;
}

static void destroy(PyObject *object) {
    Function *self = (Function *)object;
    PyObject_GC_UnTrack(object);
    for (Frame *frame; (frame = self->idle); free_frame(frame))
        self->idle = frame->next;
    Py_buffer *views[] = {&self->layout, &self->code, &self->operands, &self->registers, &self->ports};
    PyObject *objects[] = {self->host, self->names, self->claims, self->claim, self->container};
    for (int i = 0; i < 5; i++) {
        PyBuffer_Release(views[i]);
        Py_XDECREF(objects[i]);
    }
    Py_TYPE(object)->tp_free(object);
}

static PyMethodDef methods[] = {
    {"timed", (PyCFunction)(void (*)(void))timed, METH_FASTCALL,
     "Call with no claim on the Params, and give each instruction's nanoseconds, as int64 bytes."},
    {0},
};

static PyTypeObject FunctionType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "gorgo_native._runtime.Function",
    .tp_doc = "A tape that can be called. gorgo_native.machine builds it.",
    .tp_basicsize = sizeof(Function),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Function, call),
    .tp_call = PyVectorcall_Call,
    .tp_new = create,
    .tp_traverse = traverse,
    .tp_dealloc = destroy,
    .tp_methods = methods,
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "gorgo_native._runtime", .m_size = -1};

PyMODINIT_FUNC PyInit__runtime(void) {
    import_array();
    for (int type = NPY_BOOL; type <= NPY_CDOUBLE; type++)
        descriptors[type] = PyArray_DescrFromType(type);
    if (!(thread_attribute = PyUnicode_InternFromString("thread")))
        return NULL;
    pthread_atfork(await_updates, NULL, NULL);
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &FunctionType))
        Py_CLEAR(module);
    return module;
}
