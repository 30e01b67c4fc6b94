// The path of an eager call: check the tensors, allocate the results and enqueue the operation.
// It reaches PyTorch only through Python objects, so one build serves every version of both.
#include <Python.h>

#include <string.h>

#include "mircuda/mircuda.h"
#include "weights/weights.h"

enum {
    MAX_INPUTS = 10,
    MAX_OUTPUTS = 2,
    MAX_PARTS = 8,
    ROW_ALIGNMENT = 16,
    PACKED_ALIGNMENT = 256
};
enum { PACKED = 1 };   // the input that holds the packed weights
enum { PREFETCH = 4 }; // of a linear layer: another's packed weights

// Up to max_tokens tokens of a call. What is absent is NULL.
struct batch {
    void *inputs[MAX_INPUTS], *outputs[MAX_OUTPUTS];
    int64_t tokens;
    void *scratch, *stream;
    size_t scratch_bytes, prefetch_bytes;
};

union call {
    struct mircuda_linear_call linear;
    struct mircuda_moe_call moe;
    struct mircuda_head_call head;
    struct mircuda_dequantize_call dequantize;
};

#define SET_COMMON_FIELDS(call, batch)                                                             \
    ((call).tokens = (batch)->tokens, (call).input = (batch)->inputs[0],                           \
     (call).scratch = (batch)->scratch, (call).scratch_bytes = (batch)->scratch_bytes,             \
     (call).stream = (batch)->stream)

static mircuda_status run_linear(const void *linear, union call call, const struct batch *batch)
{
    SET_COMMON_FIELDS(call.linear, batch);
    call.linear.residual = batch->inputs[2];
    call.linear.norm_weight = batch->inputs[3];
    call.linear.output = batch->outputs[0];
    mircuda_weights next; // a prefetch reads only these fields
    if (batch->inputs[PREFETCH]) {
        next.device = call.linear.weights->device;
        next.memory = batch->inputs[PREFETCH];
        next.layout.bytes = (int64_t)batch->prefetch_bytes;
        call.linear.prefetch = &next;
    }
    return mircuda_linear_run(linear, &call.linear);
}

static mircuda_status run_moe(const void *moe, union call call, const struct batch *batch)
{
    SET_COMMON_FIELDS(call.moe, batch);
    call.moe.residual = batch->inputs[2];
    call.moe.router_input = batch->inputs[3];
    call.moe.norm_weight = batch->inputs[4];
    call.moe.scores = batch->inputs[5];
    call.moe.shared_gate_scores = batch->inputs[6];
    call.moe.padding = batch->inputs[7];
    call.moe.ids = batch->inputs[8];
    call.moe.weights = batch->inputs[9];
    call.moe.output = batch->outputs[0];
    return mircuda_moe_run(moe, &call.moe);
}

static mircuda_status run_head(const void *head, union call call, const struct batch *batch)
{
    SET_COMMON_FIELDS(call.head, batch);
    call.head.weights.original = batch->inputs[2];
    call.head.ids = batch->outputs[0];
    call.head.logits = batch->outputs[1];
    return mircuda_head_run(head, &call.head);
}

static mircuda_status run_dequantize(const void *dequantize, union call call,
                                     const struct batch *batch)
{
    call.dequantize.rows = batch->tokens;
    call.dequantize.ids = batch->inputs[0];
    call.dequantize.output = batch->outputs[0];
    call.dequantize.stream = batch->stream;
    return mircuda_dequantize_run(dequantize, &call.dequantize);
}

static size_t linear_scratch(const void *linear, int64_t tokens)
{
    return mircuda_linear_scratch_bytes(linear, tokens);
}

static size_t moe_scratch(const void *moe, int64_t tokens)
{
    return mircuda_moe_scratch_bytes(moe, tokens);
}

static size_t head_scratch(const void *head, int64_t tokens)
{
    return mircuda_head_scratch_bytes(head, tokens);
}

static const struct kind {
    const char *name;
    mircuda_status (*run)(const void *prepared, union call call, const struct batch *batch);
    size_t (*scratch_bytes)(const void *prepared, int64_t tokens);
} kinds[] = {
    {"linear", run_linear, linear_scratch},
    {"moe", run_moe, moe_scratch},
    {"head", run_head, head_scratch},
    {"dequantize", run_dequantize},
    {0},
};

// As Operand in _ops.py. Weights have a `shape`, which is empty for any, and no `row_bytes`.
struct operand {
    PyObject *name, *dtype, *shape, *allocate;
    Py_ssize_t width, row_bytes;
};

// Room for weights, or for a bank, which starts with its weights.
struct handle_copy {
    mircuda_weights weights;
    char rest[sizeof(mircuda_bank) - sizeof(mircuda_weights)];
};

// The pointer at `field` in the call leads to `offset` in the packed tensor: through a copy of
// `handle` if there is one, since the library ties its handles to the memory that they packed.
// That is a copy too, as like layers share it and repacking one changes its handle.
struct part {
    Py_ssize_t field, offset;
    bool has_handle;
    struct handle_copy handle;
};

// Every object is borrowed from `arguments`.
struct operation {
    PyObject *arguments;
    const struct kind *kind;
    const void *prepared;
    union call call;
    PyObject *device, *current_stream, *allocate_scratch;
    long long max_tokens;
    Py_ssize_t input_count, output_count, part_count;
    struct operand inputs[MAX_INPUTS], outputs[MAX_OUTPUTS];
    struct part parts[MAX_PARTS];
};

// The references that one call owns.
struct frame {
    PyObject *batch_shape; // the first input's, without its last dimension
    PyObject *inputs[MAX_INPUTS], *outputs[MAX_OUTPUTS], *scratch;
};

static struct {
    PyObject *clone, *contiguous, *data_ptr, *device, *dtype, *is_contiguous, *nbytes, *shape;
} names;

// Raises the package's exception for `status`. Takes over `message`, and returns false.
static bool fail(mircuda_status status, PyObject *message)
{
    PyObject *library = message ? PyImport_ImportModule("mircuda._library") : NULL;
    if (library)
        Py_XDECREF(PyObject_CallMethod(library, "fail", "iO", status, message));
    Py_XDECREF(library);
    Py_XDECREF(message);
    return false;
}

#define REFUSE(...) fail(MIRCUDA_ERROR_ARGUMENT, PyUnicode_FromFormat(__VA_ARGS__))

// Takes over `number`, which is NULL after an exception.
static bool to_pointer(PyObject *number, void **pointer)
{
    *pointer = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    return *pointer || !PyErr_Occurred();
}

static bool find_data(PyObject *tensor, void **data)
{
    return tensor && to_pointer(PyObject_CallMethodObjArgs(tensor, names.data_ptr, NULL), data);
}

static bool expect(const struct operand *operand, PyObject *tensor, PyObject *attribute,
                   PyObject *expected)
{
    PyObject *found = PyObject_GetAttr(tensor, attribute);
    const int equal = found ? PyObject_RichCompareBool(found, expected, Py_EQ) : -1;
    if (!equal)
        REFUSE("%U: expected the %U %S, got %S", operand->name, attribute, expected, found);
    Py_XDECREF(found);
    return equal > 0;
}

static PyObject *shape_of(const struct operand *operand, PyObject *batch_shape)
{
    const Py_ssize_t rank = PyTuple_Size(batch_shape);
    PyObject *width = PyLong_FromSsize_t(operand->width);
    PyObject *shape = width ? PyTuple_New(rank + 1) : NULL;
    for (Py_ssize_t i = 0; shape && i <= rank; i++)
        PyTuple_SetItem(shape, i, Py_NewRef(i < rank ? PyTuple_GetItem(batch_shape, i) : width));
    Py_XDECREF(width);
    return shape;
}

static PyObject *batch_shape_of(const struct operand *operand, PyObject *tensor)
{
    PyObject *shape = PyObject_GetAttr(tensor, names.shape), *batch_shape = NULL;
    if (!shape || !operand->width)
        return shape;
    const Py_ssize_t rank = PyTuple_Size(shape);
    if (rank > 0 && PyLong_AsSsize_t(PyTuple_GetItem(shape, rank - 1)) == operand->width)
        batch_shape = PyTuple_GetSlice(shape, 0, rank - 1);
    else
        REFUSE("%U: expected a last dimension of %zd, got %S", operand->name, operand->width,
               shape);
    Py_DECREF(shape);
    return batch_shape;
}

static bool check_shape(const struct operand *operand, PyObject *tensor, struct frame *frame)
{
    if (!operand->row_bytes)
        return !PyTuple_Size(operand->shape) ||
               expect(operand, tensor, names.shape, operand->shape);
    if (!frame->batch_shape)
        return (frame->batch_shape = batch_shape_of(operand, tensor));
    PyObject *expected = shape_of(operand, frame->batch_shape);
    const bool fits = expected && expect(operand, tensor, names.shape, expected);
    Py_XDECREF(expected);
    return fits;
}

// Kernels read dense, aligned rows, so any other tensor is copied.
static bool make_dense(PyObject *tensor, size_t alignment, PyObject **dense, void **data)
{
    if (!find_data(*dense = PyObject_CallMethodObjArgs(tensor, names.contiguous, NULL), data))
        return false;
    if ((uintptr_t)*data % alignment == 0)
        return true;
    PyObject *unaligned = *dense;
    *dense = PyObject_CallMethodObjArgs(unaligned, names.clone, NULL);
    Py_DECREF(unaligned);
    return find_data(*dense, data);
}

static bool check_tensor(const struct operation *operation, const struct operand *operand,
                         PyObject *tensor, struct frame *frame)
{
    return expect(operand, tensor, names.device, operation->device) &&
           expect(operand, tensor, names.dtype, operand->dtype) &&
           check_shape(operand, tensor, frame);
}

static bool find_bytes(PyObject *tensor, size_t *bytes)
{
    PyObject *number = PyObject_GetAttr(tensor, names.nbytes);
    *bytes = number ? PyLong_AsSize_t(number) : 0;
    Py_XDECREF(number);
    return !PyErr_Occurred();
}

// The library says which of the later inputs it misses.
static bool read_inputs(const struct operation *operation, PyObject *const *tensors,
                        Py_ssize_t count, struct frame *frame, struct batch *whole)
{
    for (Py_ssize_t i = 0; i < count; i++) {
        if (i > PACKED && tensors[i] == Py_None)
            continue;
        if (i >= operation->input_count)
            return REFUSE("ids, weights: expected None, as the layer does not start from them");
        const struct operand *operand = &operation->inputs[i];
        const bool prefetched = operand->shape != Py_None && !PyTuple_Size(operand->shape);
        const size_t alignment = i == PACKED || prefetched ? PACKED_ALIGNMENT : ROW_ALIGNMENT;
        if (!check_tensor(operation, operand, tensors[i], frame) ||
            !make_dense(tensors[i], alignment, &frame->inputs[i], &whole->inputs[i]) ||
            (prefetched && !find_bytes(tensors[i], &whole->prefetch_bytes)))
            return false;
    }
    whole->tokens = 1;
    for (Py_ssize_t i = 0; i < PyTuple_Size(frame->batch_shape); i++)
        whole->tokens *= PyLong_AsSsize_t(PyTuple_GetItem(frame->batch_shape, i));
    return true;
}

static bool read_output(const struct operation *operation, PyObject *tensor, struct frame *frame,
                        struct batch *whole)
{
    if (!check_tensor(operation, operation->outputs, tensor, frame))
        return false;
    PyObject *answer = PyObject_CallMethodObjArgs(tensor, names.is_contiguous, NULL);
    const bool dense = answer == Py_True;
    Py_XDECREF(answer);
    if (!dense)
        return answer && REFUSE("out: expected a contiguous tensor");
    return find_data(frame->outputs[0] = Py_NewRef(tensor), &whole->outputs[0]);
}

// Takes over `size`.
static bool allocate(PyObject *allocator, PyObject *size, PyObject **tensor, void **data)
{
    *tensor = size ? PyObject_CallFunctionObjArgs(allocator, size, NULL) : NULL;
    Py_XDECREF(size);
    return find_data(*tensor, data);
}

static bool allocate_all(const struct operation *operation, struct frame *frame,
                         struct batch *whole)
{
    for (Py_ssize_t i = 0; i < operation->output_count; i++) {
        const struct operand *operand = &operation->outputs[i];
        if (!frame->outputs[i] &&
            !allocate(operand->allocate, shape_of(operand, frame->batch_shape), &frame->outputs[i],
                      &whole->outputs[i]))
            return false;
    }
    if (operation->kind->scratch_bytes)
        whole->scratch_bytes = operation->kind->scratch_bytes(operation->prepared, whole->tokens);
    return !whole->scratch_bytes ||
           allocate(operation->allocate_scratch, PyLong_FromSize_t(whole->scratch_bytes),
                    &frame->scratch, &whole->scratch);
}

static void skip_rows(void **rows, const struct operand *operands, int count, int64_t tokens)
{
    for (int i = 0; i < count; i++)
        if (rows[i])
            rows[i] = (char *)rows[i] + tokens * operands[i].row_bytes;
}

static void aim(union call *call, const struct part *part, void *packed, struct handle_copy *copy)
{
    void *pointer = (char *)packed + part->offset;
    if (part->has_handle) {
        *copy = part->handle;
        copy->weights.memory = pointer;
        pointer = copy;
    }
    memcpy((char *)call + part->field, &pointer, sizeof pointer);
}

static bool enqueue(const struct operation *operation, struct batch batch)
{
    union call call = operation->call;
    struct handle_copy copies[MAX_PARTS];
    for (Py_ssize_t i = 0; i < operation->part_count; i++)
        aim(&call, &operation->parts[i], batch.inputs[PACKED], &copies[i]);
    mircuda_status status = MIRCUDA_OK;
    PyThreadState *thread = PyEval_SaveThread(); // a launch blocks while the GPU's queue is full
    for (int64_t left = batch.tokens; left && !status; left -= batch.tokens) {
        batch.tokens = left < operation->max_tokens ? left : operation->max_tokens;
        status = operation->kind->run(operation->prepared, call, &batch);
        skip_rows(batch.inputs, operation->inputs, MAX_INPUTS, batch.tokens);
        skip_rows(batch.outputs, operation->outputs, MAX_OUTPUTS, batch.tokens);
    }
    PyEval_RestoreThread(thread);
    return !status || fail(status, PyUnicode_FromFormat("%s", mircuda_last_error()));
}

static void release(const struct frame *frame)
{
    Py_XDECREF(frame->batch_shape);
    Py_XDECREF(frame->scratch);
    for (int i = 0; i < MAX_INPUTS; i++)
        Py_XDECREF(frame->inputs[i]);
    for (int i = 0; i < MAX_OUTPUTS; i++)
        Py_XDECREF(frame->outputs[i]);
}

// Takes the inputs, of which absent ones at the end may be left out, and the keyword `out`.
static PyObject *run(PyObject *capsule, PyObject *const *tensors, Py_ssize_t count,
                     PyObject *keywords)
{
    const struct operation *operation = PyCapsule_GetPointer(capsule, NULL);
    if (count <= PACKED)
        return PyErr_Format(PyExc_TypeError, "expected at least 2 arguments, got %zd", count);
    struct frame frame = {0};
    struct batch whole = {0};
    PyObject *result = NULL;
    if (read_inputs(operation, tensors, count, &frame, &whole) &&
        (!keywords || read_output(operation, tensors[count], &frame, &whole)) &&
        allocate_all(operation, &frame, &whole) &&
        to_pointer(PyObject_CallNoArgs(operation->current_stream), &whole.stream) &&
        enqueue(operation, whole))
        result = frame.outputs[1] ? PyTuple_Pack(2, frame.outputs[0], frame.outputs[1])
                                  : Py_XNewRef(frame.outputs[0]);
    release(&frame);
    return result;
}

static bool read_operands(PyObject *tuple, int most, struct operand *operands, Py_ssize_t *count)
{
    *count = PyTuple_Size(tuple);
    if (*count < 1 || *count > most)
        return REFUSE("expected 1 to %d operands, got %zd", most, *count);
    for (struct operand *to = operands; to < operands + *count; to++)
        if (!PyArg_ParseTuple(PyTuple_GetItem(tuple, to - operands), "UOnOOn", &to->name,
                              &to->dtype, &to->width, &to->shape, &to->allocate, &to->row_bytes))
            return false;
    return true;
}

static int read_pointer(PyObject *number, void *pointer)
{
    return to_pointer(Py_NewRef(number), pointer);
}

static bool read_parts(PyObject *tuple, struct part *parts, Py_ssize_t *count)
{
    *count = PyTuple_Size(tuple);
    if (*count > MAX_PARTS)
        return REFUSE("expected at most %d parts, got %zd", MAX_PARTS, *count);
    for (struct part *to = parts; to < parts + *count; to++) {
        const void *handle;
        int is_bank;
        if (!PyArg_ParseTuple(PyTuple_GetItem(tuple, to - parts), "(nn)(O&p)", &to->field,
                              &to->offset, read_pointer, &handle, &is_bank))
            return false;
        to->has_handle = handle;
        if (handle)
            memcpy(&to->handle, handle, is_bank ? sizeof to->handle : sizeof to->handle.weights);
    }
    return true;
}

static bool read_operation(PyObject *arguments, struct operation *operation)
{
    const char *kind;
    PyObject *call, *inputs, *outputs, *parts, *keep;
    if (!PyArg_ParseTuple(arguments, "sO&SLOOOO!O!O!O", &kind, read_pointer, &operation->prepared,
                          &call, &operation->max_tokens, &operation->device,
                          &operation->current_stream, &operation->allocate_scratch, &PyTuple_Type,
                          &inputs, &PyTuple_Type, &outputs, &PyTuple_Type, &parts, &keep))
        return false;
    for (operation->kind = kinds; operation->kind->name; operation->kind++)
        if (!strcmp(operation->kind->name, kind))
            break;
    if (!operation->kind->name || (size_t)PyBytes_Size(call) > sizeof operation->call)
        return REFUSE("%s: expected an operation and its call", kind);
    memcpy(&operation->call, PyBytes_AsString(call), PyBytes_Size(call));
    return read_parts(parts, operation->parts, &operation->part_count) &&
           read_operands(inputs, MAX_INPUTS, operation->inputs, &operation->input_count) &&
           read_operands(outputs, MAX_OUTPUTS, operation->outputs, &operation->output_count);
}

static void unbind(PyObject *capsule)
{
    struct operation *operation = PyCapsule_GetPointer(capsule, NULL);
    Py_DECREF(operation->arguments);
    PyMem_Free(operation);
}

static PyObject *bind_operation(PyObject *module, PyObject *arguments)
{
    (void)module;
    static PyMethodDef method = {"run", (PyCFunction)(void (*)(void))run,
                                 METH_FASTCALL | METH_KEYWORDS};
    struct operation *operation = PyMem_Calloc(1, sizeof *operation);
    if (!operation)
        return PyErr_NoMemory();
    PyObject *capsule =
        read_operation(arguments, operation) ? PyCapsule_New(operation, NULL, unbind) : NULL;
    if (!capsule) {
        PyMem_Free(operation);
        return NULL;
    }
    operation->arguments = Py_NewRef(arguments);
    PyObject *function = PyCFunction_New(&method, capsule);
    Py_DECREF(capsule);
    return function;
}

// All that a run reads from weights or a bank, except for their memory and device.
static PyObject *describe(PyObject *module, PyObject *arguments)
{
    (void)module;
    const mircuda_weights *weights;
    int is_bank;
    if (!PyArg_ParseTuple(arguments, "O&p", read_pointer, &weights, &is_bank))
        return NULL;
    const mircuda_bank *bank = is_bank ? (const mircuda_bank *)weights : &(mircuda_bank){0};
    PyObject *layout =
        PyBytes_FromStringAndSize((const char *)&weights->layout, offsetof(mircuda_layout, names));
    return Py_BuildValue("NiiiL", layout, weights->adds_residual, bank->first_expert, bank->experts,
                         (long long)bank->first_input);
}

static PyObject *memory_of(PyObject *module, PyObject *handle)
{
    (void)module;
    const mircuda_weights *weights;
    return read_pointer(handle, &weights) ? PyLong_FromVoidPtr(weights->memory) : NULL;
}

PyMODINIT_FUNC PyInit__native(void)
{
    static PyMethodDef methods[] = {{"bind", bind_operation, METH_VARARGS},
                                    {"describe", describe, METH_VARARGS},
                                    {"memory_of", memory_of, METH_O},
                                    {0}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "mircuda._native", NULL, -1, methods};
#define INTERN(name) (names.name = PyUnicode_InternFromString(#name))
    return INTERN(clone) && INTERN(contiguous) && INTERN(data_ptr) && INTERN(device) &&
                   INTERN(dtype) && INTERN(is_contiguous) && INTERN(nbytes) && INTERN(shape)
               ? PyModule_Create(&module)
               : NULL;
}
