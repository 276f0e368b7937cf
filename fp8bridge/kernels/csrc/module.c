/* The Python module. It takes addresses and sizes, so it needs neither torch's headers nor its libraries. */
#include <Python.h>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

static const Kernels *kernels = &portable_kernels;
static struct {
    const char *name;
    const Kernels *kernels;
} supported[3];
static int supported_count;

static void support(const char *name, const Kernels *set) {
    supported[supported_count].name = name;
    supported[supported_count++].kernels = kernels = set;
}

static void detect_processor(void) {
    supported_count = 0;
    support("portable", &portable_kernels);
#if defined(__x86_64__)
    unsigned eax, ebx, ecx, edx;
    bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
    support("avx2", &avx2_kernels);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
        support("avx512", &avx512_kernels);
#endif
}

static int freed(void) {
    PyErr_SetString(PyExc_RuntimeError, "fp8bridge was given a tensor whose memory has been freed");
    return 0;
}

static int parse_matrix(PyObject *fields, void *address) {
    Matrix *m = address;
    long long data, rows, columns, stride, scale = 0, down = 0, across = 0, height = 0, width = 0;
    *m = (Matrix){0};
    if (fields == Py_None) return 1;
    if (!PyArg_ParseTuple(fields, "LiLLL|LLLLL", &data, &m->type, &rows, &columns, &stride, &scale, &down, &across,
                          &height, &width))
        return 0;
    if (!data || (m->type >= E4M3 && !scale)) return freed();
    *m = (Matrix){(char *)(intptr_t)data,   m->type, rows,   columns, stride,
                  (float *)(intptr_t)scale, down,    across, height,  width};
    return 1;
}

static PyObject *finish(bool done) { return done ? Py_NewRef(Py_None) : PyErr_NoMemory(); }

static PyObject *quantize(PyObject *self, PyObject *args) {
    Matrix x, out;
    Scaling scaling;
    int threads;
    bool done;
    if (!PyArg_ParseTuple(args, "O&O&iffpi", parse_matrix, &x, parse_matrix, &out, &scaling.rule, &scaling.least_amax,
                          &scaling.least_quotient, &scaling.measured, &threads))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    done = kernels->quantize(&x, &out, scaling, threads);
    Py_END_ALLOW_THREADS
    return finish(done);
}

static PyObject *convert(void (*kernel)(const Matrix *, const Matrix *, int), PyObject *args) {
    Matrix x, out;
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&i", parse_matrix, &x, parse_matrix, &out, &threads)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    kernel(&x, &out, threads);
    Py_END_ALLOW_THREADS
    return finish(true);
}

static PyObject *dequantize(PyObject *self, PyObject *args) { return convert(kernels->dequantize, args); }

static PyObject *transpose(PyObject *self, PyObject *args) { return convert(kernels->transpose, args); }

/* The matrices of a matmul, parsed once, as bytes. Each call then brings only their addresses. */
static PyObject *describe(PyObject *self, PyObject *args) {
    Matrix m[4];
    if (!PyArg_ParseTuple(args, "O&O&O&O&", parse_matrix, m, parse_matrix, m + 1, parse_matrix, m + 2, parse_matrix,
                          m + 3))
        return NULL;
    return PyBytes_FromStringAndSize((const char *)m, sizeof m);
}

/* Reads a description, and then the address of each matrix and of each one's scales. Returns the thread count, or 0. */
static int parse_call(PyObject *const *args, Py_ssize_t count, Matrix m[4]) {
    if (count != 10) return PyErr_BadArgument();
    const char *description = PyBytes_AsString(args[0]);
    if (!description) return 0;
    memcpy(m, description, 4 * sizeof *m);
    for (int i = 0; i < 4; i++) {
        bool has_data = m[i].data, has_scale = m[i].scale;
        m[i].data = PyLong_AsVoidPtr(args[1 + 2 * i]);
        m[i].scale = PyLong_AsVoidPtr(args[2 + 2 * i]);
        if ((has_data && !m[i].data) || (has_scale && !m[i].scale)) return freed();
    }
    return (int)PyLong_AsLong(args[9]);
}

static PyObject *matmul(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    Matrix m[4];
    int threads = parse_call(args, count, m);
    bool done;
    if (threads < 1) return NULL;
    Py_BEGIN_ALLOW_THREADS
    done = kernels->matmul(m, m + 1, m[2].data ? m + 2 : NULL, m + 3, threads);
    Py_END_ALLOW_THREADS
    return finish(done);
}

/* A part of a matrix, which starts where a block does. */
static Matrix part(Matrix m, int64_t row, int64_t rows, int64_t column, int64_t columns) {
    m.data += (row * m.stride + column) * item_size(m.type);
    if (m.scale && m.block_rows != WHOLE) m.scale += row / m.block_rows * m.scale_row_stride;
    if (m.scale && m.block_columns != WHOLE) m.scale += column / m.block_columns * m.scale_column_stride;
    m.rows = rows;
    m.columns = columns;
    return m;
}

/* `b` is the first expert. One that got no token is not read. The caller has checked the ends. */
static PyObject *grouped_matmul(PyObject *self, PyObject *args) {
    Matrix a, b, out;
    long long address, count, codes_step, scale_step;
    int threads;
    bool done = true;
    if (!PyArg_ParseTuple(args, "O&O&O&LLLLi", parse_matrix, &a, parse_matrix, &b, parse_matrix, &out, &address, &count,
                          &codes_step, &scale_step, &threads))
        return NULL;
    const int32_t *ends = (const int32_t *)(intptr_t)address;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0, start = 0; done && i < count; start = ends[i++]) {
        if (ends[i] == start) continue;
        Matrix tokens = part(a, start, ends[i] - start, 0, a.columns), expert = b;
        Matrix result = part(out, start, tokens.rows, 0, out.columns);
        expert.data += i * codes_step;
        expert.scale += i * scale_step;
        done = kernels->matmul(&tokens, &expert, NULL, &result, threads);
    }
    Py_END_ALLOW_THREADS
    return finish(done);
}

/* The groups divide the inner dimension. `out` is the first result, and the others lie below it. */
static PyObject *grouped_outer(PyObject *self, PyObject *args) {
    Matrix a, b, out;
    long long address, count;
    int threads;
    bool done = true;
    if (!PyArg_ParseTuple(args, "O&O&O&LLi", parse_matrix, &a, parse_matrix, &b, parse_matrix, &out, &address, &count,
                          &threads))
        return NULL;
    const int32_t *ends = (const int32_t *)(intptr_t)address;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0, start = 0; done && i < count; start = ends[i++]) {
        if (ends[i] == start) continue;
        Matrix left = part(a, 0, a.rows, start, ends[i] - start), right = part(b, 0, b.rows, start, left.columns);
        Matrix result = part(out, i * out.rows, out.rows, 0, out.columns);
        done = kernels->matmul(&left, &right, NULL, &result, threads);
    }
    Py_END_ALLOW_THREADS
    return finish(done);
}

static PyObject *instruction_sets(PyObject *self, PyObject *unused) {
    PyObject *names = PyList_New(supported_count);
    for (int i = 0; names && i < supported_count; i++)
        PyList_SetItem(names, i, PyUnicode_FromString(supported[i].name));
    return names;
}

static PyObject *selected(PyObject *self, PyObject *unused) {
    int i = 0;
    while (supported[i].kernels != kernels) i++;
    return PyUnicode_FromString(supported[i].name);
}

static PyObject *select_set(PyObject *self, PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    for (int i = 0; i < supported_count; i++)
        if (!strcmp(name, supported[i].name)) {
            kernels = supported[i].kernels;
            return finish(true);
        }
    return PyErr_Format(PyExc_ValueError, "this processor has no %s kernels", name);
}

static PyMethodDef methods[] = {
    {"quantize", quantize, METH_VARARGS, NULL},
    {"dequantize", dequantize, METH_VARARGS, NULL},
    {"transpose", transpose, METH_VARARGS, NULL},
    {"describe", describe, METH_VARARGS, NULL},
    {"matmul", (PyCFunction)(void (*)(void))matmul, METH_FASTCALL, NULL},
    {"grouped_matmul", grouped_matmul, METH_VARARGS, NULL},
    {"grouped_outer", grouped_outer, METH_VARARGS, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"selected", selected, METH_NOARGS, NULL},
    {"select", select_set, METH_VARARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cpu", NULL, -1, methods};

PyMODINIT_FUNC PyInit__cpu(void) {
    detect_processor();
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "threaded", find_thread_pool()) < 0) Py_CLEAR(module);
    return module;
}
