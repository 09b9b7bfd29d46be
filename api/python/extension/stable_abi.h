/* The few names of CPython's stable ABI that the extension uses. The interpreter that loads it
 * supplies them.
 *
 * They are declared here, and not by Python.h, so that a build needs no Python and serves every
 * CPython from 3.10 on. Nothing here depends on the layout of an object. test_header.py has the
 * compiler compare these declarations with Python's own. */
#ifndef API_PYTHON_EXTENSION_STABLE_ABI_H
#define API_PYTHON_EXTENSION_STABLE_ABI_H

#include <sys/types.h>

/* NOLINTBEGIN(bugprone-reserved-identifier): the tags are CPython's. */
typedef struct _object PyObject;
typedef struct _ts PyThreadState;
/* NOLINTEND(bugprone-reserved-identifier) */

#ifndef Py_PYTHON_H
#define METH_FASTCALL 0x0080
#define PyBUF_SIMPLE 0

typedef struct PyMethodDef {
    const char *ml_name;
    PyObject *(*ml_meth)(PyObject *, PyObject *);
    int ml_flags;
    const char *ml_doc;
} PyMethodDef;

typedef struct {
    void *buf;
    PyObject *obj;
    ssize_t len, itemsize;
    int readonly, ndim;
    char *format;
    ssize_t *shape, *strides, *suboffsets;
    void *internal;
} Py_buffer;
#endif

/* The parentheses keep Python.h's macro of this name from expanding. */
PyObject *(PyCFunction_NewEx)(PyMethodDef *method, PyObject *self, PyObject *module);
int PyObject_GetBuffer(PyObject *object, Py_buffer *view, int flags);
void PyBuffer_Release(Py_buffer *view);
size_t PyLong_AsSize_t(PyObject *number);
PyObject *PyLong_FromLong(long value);
PyObject *PyErr_Occurred(void);
void PyErr_Clear(void);
int PyErr_BadArgument(void);
PyThreadState *PyEval_SaveThread(void);
void PyEval_RestoreThread(PyThreadState *thread);

#endif
