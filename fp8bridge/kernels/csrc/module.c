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
} supported[4];
static int supported_count;
static bool has_amx;
enum { AMX_BF16 = 1 << 22 }; /* in CPUID leaf 7 */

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
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl"))
        return;
    support("avx512", &avx512_kernels);
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi"))
        support("avx512_bf16", &avx512_bf16_kernels);
    has_amx = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & AMX_BF16);
#endif
}

static int freed(void) {
    PyErr_SetString(PyExc_RuntimeError, "fp8bridge was given a tensor whose memory has been freed");
    return 0;
}

static int parse_matrix(PyObject *fields, void *address) {
    Matrix *m = address;
    long long data, rows, columns, stride, scale = 0, down = 0, across = 0, height = 0, width = 0;
    int type, scale_type = F32;
    *m = (Matrix){0};
    if (fields == Py_None) return 1;
    if (!PyArg_ParseTuple(fields, "LiLLL|LiLLLL", &data, &type, &rows, &columns, &stride, &scale, &scale_type, &down,
                          &across, &height, &width))
        return 0;
    if (!data || (type >= E4M3 && !scale)) return freed();
    *m = (Matrix){(char *)(intptr_t)data,  type,       rows, columns, stride,
                  (char *)(intptr_t)scale, scale_type, down, across,  height, width};
    return 1;
}

static PyObject *finish(bool done) { return done ? Py_NewRef(Py_None) : PyErr_NoMemory(); }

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

/* A matmul has a, b, bias and out. A cast has x, its codes, those of its transpose, and its amaxes. */
typedef struct {
    Matrix m[4];
    Scaling scaling;
} Call;

/* Parses a call once, into bytes. Each use of it then brings only addresses. */
static PyObject *describe(PyObject *self, PyObject *args) {
    Call call = {0};
    Matrix *m = call.m;
    if (!PyArg_ParseTuple(args, "O&O&O&O&|iff", parse_matrix, m, parse_matrix, m + 1, parse_matrix, m + 2, parse_matrix,
                          m + 3, &call.scaling.rule, &call.scaling.least_amax, &call.scaling.least_quotient))
        return NULL;
    return PyBytes_FromStringAndSize((const char *)&call, sizeof call);
}

/* Reads a description, and the address of each matrix and of each one's scales. Returns the thread count, or 0. */
static int parse_call(PyObject *const *args, Py_ssize_t count, Call *call) {
    if (count != 10) return PyErr_BadArgument();
    const char *description = PyBytes_AsString(args[0]);
    if (!description) return 0;
    memcpy(call, description, sizeof *call);
    for (Matrix *m = call->m; m < call->m + 4; m++) {
        bool has_data = m->data, has_scale = m->scale;
        m->data = PyLong_AsVoidPtr(*++args);
        m->scale = PyLong_AsVoidPtr(*++args);
        if ((has_data && !m->data) || (has_scale && !m->scale)) return freed();
    }
    return (int)PyLong_AsLong(args[1]);
}

static int64_t block_count(int64_t size, int64_t extent) { return extent == WHOLE ? 1 : (size + extent - 1) / extent; }

static bool cast_transposed(const Matrix *x, const Matrix *plain, const Matrix *out, Scaling scaling, int threads) {
    /* The codes as they lie in x. Their scales are those of `out`, read the other way. */
    Matrix upright = {plain->data, out->type, x->rows, x->columns, plain->stride, out->scale, out->scale_type,
                      out->scale_column_stride, out->scale_row_stride, out->block_columns, out->block_rows};
    if (plain->data && out->block_rows == out->block_columns) {
        for (int64_t i = 0; i < block_count(x->rows, plain->block_rows); i++)
            for (int64_t j = 0; j < block_count(x->columns, plain->block_columns); j++)
                memcpy(scale_address(&upright, i, j), scale_address(plain, i, j), (size_t)item_size(out->scale_type));
        kernels->transpose(&upright, out, threads);
        return true;
    }
    upright.stride = x->columns;
    upright.data = malloc((size_t)(x->rows * x->columns));
    bool done = upright.data && kernels->quantize(x, &upright, scaling, threads);
    if (done) kernels->transpose(&upright, out, threads);
    free(upright.data);
    return done;
}

static PyObject *quantize(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    Call call;
    Matrix *x = call.m, *plain = x + 1, *transposed = x + 2;
    int threads = parse_call(args, count, &call);
    bool done;
    if (threads < 1) return NULL;
    call.scaling.amax = (const float *)call.m[3].data;
    Py_BEGIN_ALLOW_THREADS
    done = (!plain->data || kernels->quantize(x, plain, call.scaling, threads)) &&
           (!transposed->data || cast_transposed(x, plain, transposed, call.scaling, threads));
    Py_END_ALLOW_THREADS
    return finish(done);
}

static PyObject *matmul(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    Call call;
    Matrix *m = call.m;
    int threads = parse_call(args, count, &call);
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
    if (m.scale && m.block_rows != WHOLE) m.scale = scale_address(&m, row / m.block_rows, 0);
    if (m.scale && m.block_columns != WHOLE) m.scale = scale_address(&m, 0, column / m.block_columns);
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
        expert.scale += i * scale_step * item_size(b.scale_type);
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
    {"quantize", (PyCFunction)(void (*)(void))quantize, METH_FASTCALL, NULL},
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
    if (module && PyModule_AddIntConstant(module, "has_amx", has_amx) < 0) Py_CLEAR(module);
    return module;
}
