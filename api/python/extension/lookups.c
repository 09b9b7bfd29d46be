/* The Python package's lookups in one table. For a few keys, a call through ctypes would take
 * longer than the engine does. _lookups.py loads this file, and describes each function.
 *
 * It is not linked to the library, but is given the calls of the one that the package loaded. */
#include <stdatomic.h>
#include <stdlib.h>

#include "embtier.h"
#include "stable_abi.h"

/* What a function returns, in place of a status, if it did not call the engine. */
enum { DECLINED = -1 };

/* The Gate of _handle.py, which keeps a store from being freed during a lookup. */
struct gate {
    _Atomic uint64_t closed, lookups;
};

static __typeof__(embtier_lookup) *lookup_in_library;
static __typeof__(embtier_lookup_pooled) *lookup_pooled_in_library;

/* An argument that Python passes as an int. */
union word {
    size_t number;
    void *address;
};

static bool read_words(PyObject *const *arguments, size_t count, union word *out)
{
    for (size_t i = 0; i < count; i++)
        if ((out[i].number = PyLong_AsSize_t(arguments[i])) == SIZE_MAX && PyErr_Occurred())
            return false;
    return true;
}

static PyObject *fail_argument_count(void)
{
    PyErr_BadArgument();
    return NULL;
}

/* Runs a lookup unless its store is closed. Other Python threads run meanwhile. */
static int run(struct gate *gate, const embtier_feature *f)
{
    int status = DECLINED;
    gate->lookups++;
    PyThreadState *thread = PyEval_SaveThread();
    if (!gate->closed && f->offsets)
        status = lookup_pooled_in_library(f->table, f->keys, f->key_count, f->offsets, f->bag_count,
                                          f->rows_out, f->options);
    else if (!gate->closed)
        status = lookup_in_library(f->table, f->keys, f->key_count, f->rows_out, f->options);
    gate->lookups--;
    PyEval_RestoreThread(thread);
    return status;
}

/* The arguments, in order. Each function takes the first few. */
enum { GATE, TABLE, KEYS, KEY_COUNT, ROWS, OPTIONS, STARTS, BAG_COUNT, WEIGHTS, WORDS };

static embtier_feature feature_of(const union word *words)
{
    return (embtier_feature){.table = words[TABLE].address,
                             .keys = words[KEYS].address,
                             .key_count = words[KEY_COUNT].number,
                             .rows_out = words[ROWS].address,
                             .options = words[OPTIONS].address};
}

static PyObject *lookup(PyObject *self, PyObject *const *arguments, ssize_t count)
{
    (void)self;
    union word words[OPTIONS + 1];
    if (count != OPTIONS + 1) return fail_argument_count();
    if (!read_words(arguments, OPTIONS + 1, words)) return NULL;
    embtier_feature feature = feature_of(words);
    return PyLong_FromLong(run(words[GATE].address, &feature));
}

static PyObject *lookup_arrays(PyObject *self, PyObject *const *arguments, ssize_t count)
{
    (void)self;
    union word words[KEYS];
    Py_buffer keys, rows;
    int status = DECLINED;
    if (count != KEYS + 2) return fail_argument_count();
    if (!read_words(arguments, KEYS, words)) return NULL;
    if (PyObject_GetBuffer(arguments[KEYS], &keys, PyBUF_SIMPLE) == 0) {
        if ((uintptr_t)keys.buf % sizeof(int64_t) == 0 &&
            PyObject_GetBuffer(arguments[KEYS + 1], &rows, PyBUF_SIMPLE) == 0) {
            status = run(words[GATE].address,
                         &(embtier_feature){.table = words[TABLE].address,
                                            .keys = keys.buf,
                                            .key_count = (size_t)keys.len / sizeof(int64_t),
                                            .rows_out = rows.buf});
            PyBuffer_Release(&rows);
        }
        PyBuffer_Release(&keys);
    }
    if (status == DECLINED) PyErr_Clear();
    return PyLong_FromLong(status);
}

static PyObject *lookup_bags(PyObject *self, PyObject *const *arguments, ssize_t count)
{
    (void)self;
    union word words[WORDS];
    if (count != WORDS) return fail_argument_count();
    if (!read_words(arguments, WORDS, words)) return NULL;
    embtier_feature feature = feature_of(words);
    embtier_call_options options = *feature.options;
    options.weights = words[WEIGHTS].address;
    feature.options = &options;

    const int64_t *starts = words[STARTS].address;
    size_t bags = feature.bag_count = words[BAG_COUNT].number;
    int64_t *offsets = bags <= EMBTIER_MAX_CALL_KEYS ? malloc((bags + 1) * sizeof *offsets) : NULL;
    if (!offsets) return PyLong_FromLong(DECLINED);
    int64_t length = bags ? (int64_t)(feature.key_count / bags) : 0;
    /* If each key is a bag of its own, the lookup need not pool, and is faster. */
    bool pools = options.weights || bags != feature.key_count;
    for (int64_t bag = 0; bag < (int64_t)bags; bag++) {
        offsets[bag] = starts ? starts[bag] : bag * length;
        pools |= offsets[bag] != bag;
    }
    offsets[bags] = (int64_t)feature.key_count;
    feature.offsets = pools ? offsets : NULL;
    int status = run(words[GATE].address, &feature);
    free(offsets);
    return PyLong_FromLong(status);
}

/* Takes the library's two calls, and returns the function of that number as a Python object. */
__attribute__((visibility("default"))) PyObject *
embtier_python_function(size_t number, __typeof__(embtier_lookup) *plain,
                        __typeof__(embtier_lookup_pooled) *pooled)
{
#define METHOD(name)                                                                               \
    {                                                                                              \
#name, (PyObject * (*)(PyObject *, PyObject *))(void (*)(void))(name), METH_FASTCALL, NULL \
    }
    static PyMethodDef methods[] = {METHOD(lookup), METHOD(lookup_arrays), METHOD(lookup_bags)};
    lookup_in_library = plain;
    lookup_pooled_in_library = pooled;
    return PyCFunction_NewEx(&methods[number], NULL, NULL);
}
