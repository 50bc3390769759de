/* One library with two faces: a Python module that opens channels, and the operator that onnxruntime runs on them.
 *
 * The ranks of a job make their calls one at a time, so the state here needs no lock.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdlib.h>
#include <time.h>

#include "channel.h"
#include "ort_api.h"

enum { MOST_DIMENSIONS = 64 };

typedef struct Entry {
    Channel channel;
    long long key;
    PyObject *wait; /* returns once the others have arrived */
    struct Entry *next;
} Entry;

static Entry *entries;
static long long operations; /* that have ended, for good or ill */
static double seconds;       /* that they took */
static Outcome failure;      /* of the latest, until Python takes it */
static PyObject *interruption;

static Entry *find(long long key) {
    Entry *entry = entries;
    while (entry && entry->key != key)
        entry = entry->next;
    return entry;
}

/* Python notices signals and ranks that have left. What it raises is kept, since onnxruntime would replace it. */
static bool wait_in_python(Channel *channel) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyObject_CallNoArgs(((Entry *)channel)->wait);
    if (!result) {
        PyObject *type, *traceback;
        Py_CLEAR(interruption);
        PyErr_Fetch(&type, &interruption, &traceback);
        PyErr_NormalizeException(&type, &interruption, &traceback);
        Py_XDECREF(type);
        Py_XDECREF(traceback);
    }
    Py_XDECREF(result);
    PyGILState_Release(state);
    return result != NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* The operator: sum, token = AllReduce<channel>(term, token). A token has no elements that count. */

static Status create(const void *op, const void *api, const void *info, void **kernel) {
    int64_t key;
    ORT_TRY(ort_integer_attribute(info, "channel", &key));
    return (*kernel = find(key)) ? NULL : ort_status(ORT_FAIL, "no channel is open for this AllReduce");
}

static Status read_shape(const void *tensor, int64_t *dimensions, size_t *rank, size_t *count) {
    void *shape;
    ORT_TRY(ort_shape(tensor, &shape));
    Status status = ort_rank(shape, rank);
    status = status ? status : ort_dimensions(shape, dimensions, MOST_DIMENSIONS);
    status = status ? status : ort_element_count(shape, count);
    ort_release_shape(shape);
    return status || *rank <= MOST_DIMENSIONS ? status : ort_status(ORT_FAIL, "the tensor has too many dimensions");
}

static Status compute(void *kernel, void *context) {
    const void *operand;
    void *result, *token;
    float *term, *sum;
    int64_t dimensions[MOST_DIMENSIONS];
    size_t rank, count;
    ORT_TRY(ort_input(context, 0, &operand));
    ORT_TRY(read_shape(operand, dimensions, &rank, &count));
    ORT_TRY(ort_output(context, 0, dimensions, rank, &result));
    ORT_TRY(ort_output(context, 1, dimensions, 0, &token));
    ORT_TRY(ort_data(operand, &term));
    ORT_TRY(ort_data(result, &sum));

    double start = now();
    failure = all_reduce(kernel, term, sum, count);
    seconds += now() - start;
    operations++;
    return failure == DONE ? NULL : ort_status(ORT_FAIL, "the AllReduce has no result");
}

static const char *name(const void *op) { return "AllReduce"; }
static const char *on_the_cpu(const void *op) { return NULL; }
static size_t two(const void *op) { return 2; }
static int floats(const void *op, size_t index) { return ORT_FLOAT; }
static int by_default(const void *op, size_t index) { return 0; }
static void keep(void *kernel) {}

static const Operator operator = {
    .version = ORT_VERSION,
    .name = name,
    .provider = on_the_cpu,
    .input_count = two,
    .output_count = two,
    .input_type = floats,
    .output_type = floats,
    .input_is_optional = by_default,
    .output_is_optional = by_default,
    .input_memory = by_default,
    .create = create,
    .compute = compute,
    .destroy = keep,
};

Py_EXPORTED_SYMBOL Status RegisterCustomOps(void *options, const ApiBase *base) {
    static void *domain; /* it must outlive every session */
    ort_table = base->table(ORT_VERSION);
    if (!domain) {
        ORT_TRY(ort_new_domain("ai.specc.shared", &domain));
        ORT_TRY(ort_add_operator(domain, &operator));
    }
    return ort_add_domain(options, domain);
}

/* The module, which _native.pyi describes. */

static PyObject *open_channel(PyObject *module, PyObject *arguments) {
    Entry entry = {.channel.wait = wait_in_python, .next = entries};
    Channel *channel = &entry.channel;
    unsigned long long address;
    if (!PyArg_ParseTuple(arguments, "LKiiO", &entry.key, &address, &channel->size, &channel->own, &entry.wait))
        return NULL;
    channel->members = (Member *)(uintptr_t)((address + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE);
    Entry *kept = malloc(sizeof entry);
    if (!kept)
        return PyErr_NoMemory();
    Py_INCREF(entry.wait);
    *kept = entry;
    entries = kept;
    Py_RETURN_NONE;
}

static Channel *channel_named(PyObject *key) {
    Entry *entry = find(PyLong_AsLongLong(key));
    if (!entry)
        PyErr_SetObject(PyExc_KeyError, key);
    return (Channel *)entry;
}

static PyObject *poll_channel(PyObject *module, PyObject *key) {
    Channel *channel = channel_named(key);
    return channel ? PyBool_FromLong(has_arrived(channel)) : NULL;
}

static PyObject *take_failure(PyObject *module, PyObject *unused) {
    Outcome outcome = failure;
    failure = DONE;
    if (outcome != INTERRUPTED)
        return PyLong_FromLong(outcome);
    PyErr_SetObject((PyObject *)Py_TYPE(interruption), interruption);
    return NULL;
}

static PyObject *abandon(PyObject *module, PyObject *key) {
    Channel *channel = channel_named(key);
    if (!channel)
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    failure = exchange(channel, NULL, 0, NO_TENSOR);
    Py_END_ALLOW_THREADS
    return take_failure(module, NULL);
}

static PyObject *tally(PyObject *module, PyObject *unused) { return Py_BuildValue("Ld", operations, seconds); }

static PyMethodDef functions[] = {
    {"open_channel", open_channel, METH_VARARGS, NULL},
    {"has_arrived", poll_channel, METH_O, NULL},
    {"take_failure", take_failure, METH_NOARGS, NULL},
    {"abandon", abandon, METH_O, NULL},
    {"tally", tally, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntConstant(module, "MEMBER_BYTES", sizeof(Member) + CACHE_LINE) ||
                   PyModule_AddIntMacro(module, ABANDONED) || PyModule_AddIntMacro(module, MISMATCHED)))
        Py_CLEAR(module);
    return module;
}
