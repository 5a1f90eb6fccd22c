/* Makes a batch of CUDA launches in one call from Python. It includes no CUDA or torch header: the
 * driver's functions come as addresses, and the three structs that they take are declared here.
 *
 * launches.py writes the batch, and python_launcher.py does the same as this file, more slowly. */
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* A CUlaunchAttribute and a CUlaunchConfig. */
struct attribute {
    int32_t id, padding;
    int64_t value[8];
};

struct config {
    uint32_t grid[3], block[3], shared_bytes;
    void *stream;
    const struct attribute *attributes;
    uint32_t attribute_count;
};

struct driver {
    void *context;
    int (*get_context)(void **);
    int (*push_context)(void *);
    int (*pop_context)(void **);
    int (*launch)(const struct config *, void *function, void **arguments, void **extra);
    int (*encode_map)(void *map, int type, uint32_t rank, void *address, const uint64_t *sizes,
                      const uint64_t *strides, const uint32_t *box, const uint32_t *steps,
                      int interleave, int swizzle, int promotion, int fill);
};

/* A batch is a sequence of these. Each is followed by its kernel's argument, and then its maps. */
struct launch {
    int64_t function, blocks, depth, threads, shared_bytes;
    int64_t attribute; /* one to switch on, or 0 */
    int64_t argument_bytes, maps;
};

/* A stack of matrices that the copy engine reads in boxes, with 128-byte swizzling. */
struct tensor_map {
    int64_t offset; /* of the field within the argument */
    int64_t type, address;
    uint64_t sizes[3], strides[2];
    int64_t box[2];
};

/* Where in the batch one of the call's numbers goes, and what it must fit in. */
struct patch {
    int64_t number, offset, bytes, least, most;
};

enum { INVALID_VALUE = 1, SWIZZLE_128B = 3, PROMOTION_256B = 3, MAP_BYTES = 128 };
enum { SMALL_BATCH = 8192, FIXED_ARGUMENTS = 6 };

static int encode(const struct driver *driver, const struct tensor_map *map, char *argument) {
    _Alignas(64) char encoded[MAP_BYTES];
    const uint32_t box[] = {map->box[0], map->box[1], 1}, steps[] = {1, 1, 1};
    if (!map->sizes[0] || !map->sizes[1] || !map->sizes[2]) return 0; /* it is never read */
    int status = driver->encode_map(encoded, map->type, 3, (void *)map->address, map->sizes,
                                    map->strides, box, steps, 0, SWIZZLE_128B, PROMOTION_256B, 0);
    memcpy(argument + map->offset, encoded, MAP_BYTES);
    return status;
}

static int launch_one(const struct driver *driver, struct launch *launch, void *stream) {
    if (launch->blocks == 0) return 0;
    if (launch->blocks > INT32_MAX) return INVALID_VALUE;
    char *argument = (char *)(launch + 1);
    const struct tensor_map *maps = (const struct tensor_map *)(argument + launch->argument_bytes);
    for (int64_t i = 0; i < launch->maps; i++) {
        int status = encode(driver, &maps[i], argument);
        if (status) return status;
    }
    const struct attribute attribute = {launch->attribute, 0, {1}};
    const struct config config = {{launch->blocks, launch->depth, 1}, {launch->threads, 1, 1},
                                  launch->shared_bytes, stream, &attribute, attribute.id != 0};
    return driver->launch(&config, (void *)launch->function, (void **)&argument, NULL);
}

/* Returns the driver's status, and leaves in `done` how many launches were made. */
static int launch_all(const struct driver *driver, char *batch, char *end, void *stream, int *done) {
    void *current = NULL; /* a fresh thread has no context, and any may have another GPU's */
    int status = 0, pushes = driver->get_context(&current) || current != driver->context;
    if (pushes && (status = driver->push_context(driver->context))) return status;
    while (batch < end) {
        struct launch *launch = (struct launch *)batch;
        if ((status = launch_one(driver, launch, stream))) break;
        batch += sizeof *launch + launch->argument_bytes + launch->maps * sizeof(struct tensor_map);
        ++*done;
    }
    if (pushes) driver->pop_context(&current);
    return status;
}

static int apply_patches(char *batch, PyObject *patches, PyObject *const *numbers, Py_ssize_t count) {
    char *next;
    Py_ssize_t bytes;
    if (PyBytes_AsStringAndSize(patches, &next, &bytes)) return -1;
    for (struct patch patch; bytes > 0; bytes -= sizeof patch, next += sizeof patch) {
        memcpy(&patch, next, sizeof patch);
        if (patch.number >= count) return PyErr_Format(PyExc_TypeError, "too few numbers"), -1;
        int64_t value = PyLong_AsLongLong(numbers[patch.number]);
        if (value == -1 && PyErr_Occurred()) return -1;
        if (value < patch.least || value > patch.most) {
            PyErr_Format(PyExc_OverflowError, "%lld is too large for a kernel", (long long)value);
            return -1;
        }
        memcpy(batch + patch.offset, &value, patch.bytes); /* CUDA's hosts are little-endian */
    }
    return 0;
}

/* launch(driver, batch, patches, get_stream, device, fail, *numbers) */
static PyObject *launch(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count < FIXED_ARGUMENTS) return PyErr_Format(PyExc_TypeError, "too few arguments");
    char *functions = PyBytes_AsString(args[0]), *template;
    Py_ssize_t bytes;
    if (!functions || PyBytes_AsStringAndSize(args[1], &template, &bytes)) return NULL;
    struct driver driver;
    memcpy(&driver, functions, sizeof driver);

    PyObject *handle = PyObject_CallFunctionObjArgs(args[3], args[4], NULL);
    if (!handle) return NULL;
    void *stream = PyLong_AsVoidPtr(handle);
    Py_DECREF(handle);
    if (PyErr_Occurred()) return NULL;

    /* A copy for each call, since several threads may launch the same batch. */
    _Alignas(8) char small[SMALL_BATCH];
    char *batch = bytes <= SMALL_BATCH ? small : malloc(bytes);
    if (!batch) return PyErr_NoMemory();
    memcpy(batch, template, bytes);
    int status = 0, done = 0;
    if (apply_patches(batch, args[2], args + FIXED_ARGUMENTS, count - FIXED_ARGUMENTS) == 0) {
        PyThreadState *state = PyEval_SaveThread(); /* a launch waits while the queue is full */
        status = launch_all(&driver, batch, batch + bytes, stream, &done);
        PyEval_RestoreThread(state);
    }
    if (batch != small) free(batch);
    if (PyErr_Occurred()) return NULL;
    return status ? PyObject_CallFunction(args[5], "ii", status, done) : Py_BuildValue("");
}

static PyMethodDef methods[] = {
    {"launch", (PyCFunction)(void (*)(void))launch, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot slots[] = {
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED}, /* calls share nothing */
#endif
    {0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_launcher", .m_methods = methods,
                                 .m_slots = slots};

PyMODINIT_FUNC PyInit__launcher(void) { return PyModuleDef_Init(&definition); }
