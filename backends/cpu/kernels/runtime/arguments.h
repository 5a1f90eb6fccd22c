/* Turns a call's Python arguments into integers, which takes far longer in Python.
 *
 * An int is itself, None is 0 and a tensor is its address. A list or a tuple is the address of a
 * table of its items, with those of nested ones in line. */
#pragma once

#include <Python.h>

#include "runtime/call.h"

static PyObject *data_ptr_name; /* interned at import */

/* All tables of a call, one after another. */
struct tables {
    int64_t *values; /* for the caller to free */
    int64_t count, room;
};

static bool read_integer(int64_t *integer, PyObject *value) {
    if (value == Py_None) {
        *integer = 0;
    } else if (PyLong_CheckExact(value) || PyBool_Check(value)) {
        *integer = PyLong_AsLongLong(value);
    } else {
        PyObject *data = PyObject_CallMethodObjArgs(value, data_ptr_name, NULL);
        if (!data) {
            /* A NumPy integer, or else the error for what is neither a number nor a tensor. */
            if (!PyErr_ExceptionMatches(PyExc_AttributeError)) return false;
            PyErr_Clear();
        }
        *integer = PyLong_AsLongLong(data ? data : value);
        Py_XDECREF(data);
    }
    return *integer != -1 || !PyErr_Occurred();
}

static bool is_table(PyObject *value) {
    return !PyLong_CheckExact(value) && (PyList_Check(value) || PyTuple_Check(value));
}

static bool grow(struct tables *tables) {
    int64_t room = max(128, 2 * tables->room);
    int64_t *values = realloc(tables->values, room * sizeof *values);
    if (!values) return PyErr_NoMemory();
    tables->values = values, tables->room = room;
    return true;
}

static bool append(struct tables *tables, PyObject *value) {
    if (!is_table(value))
        return (tables->count < tables->room || grow(tables)) &&
               read_integer(&tables->values[tables->count++], value);
    bool is_list = PyList_Check(value);
    Py_ssize_t count = is_list ? PyList_Size(value) : PyTuple_Size(value);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = is_list ? PyList_GetItem(value, i) : PyTuple_GetItem(value, i);
        if (!item || !append(tables, item)) return false;
    }
    return true;
}

static bool read_arguments(int64_t *integers, struct tables *tables, PyObject *const *args,
                           int count) {
    for (int i = 0; i < count; i++) {
        integers[i] = tables->count;
        if (!(is_table(args[i]) ? append(tables, args[i]) : read_integer(&integers[i], args[i])))
            return false;
    }
    /* Only now do the tables lie still. */
    for (int i = 0; tables->values && i < count; i++)
        if (is_table(args[i])) integers[i] = (intptr_t)(tables->values + integers[i]);
    return true;
}
