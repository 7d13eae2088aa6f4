// The one TensorFlow operation behind all kernels. Its attributes say which kernel a node runs.
#include "call.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_ARGUMENTS = 16, LONGEST_TEXT = 512, MOST_TEMPORARIES = 4 };
// Sizes up to this can be multiplied by small factors, and never overflow.
static const int64_t MOST_ELEMENTS = INT64_C(1) << 48;

static TensorFlow tf;

// What the graph says about one node. Its signature is the kernel's name, then the inputs' names,
// then the settings' names, with a space between each two.
typedef struct {
    void (*kernel)(Call *);
    char signature[LONGEST_TEXT];
    int n_inputs, n_outputs, n_settings;
    const char *input_names[MOST_ARGUMENTS], *setting_names[MOST_ARGUMENTS];
    int input_types[MOST_ARGUMENTS], output_types[MOST_ARGUMENTS];
    double settings[MOST_ARGUMENTS];
} Node;

struct Call {
    const Node *node;
    TF_OpKernelContext *context;
    TF_Status *status;
    int n_outputs, n_temporaries;
    uint32_t inputs_read;
    void *temporaries[MOST_TEMPORARIES];
    jmp_buf exit;
};

void refuse(Call *call, const char *format, ...) {
    char reason[LONGEST_TEXT];
    char message[2 * LONGEST_TEXT + 32];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    (void)snprintf(message, sizeof message, "kernel %s: %s", call->node->signature, reason);
    tf.SetStatus(call->status, TF_INVALID_ARGUMENT, message);
    longjmp(call->exit, 1);
}

__attribute__((noreturn)) static void out_of_memory(Call *call) {
    tf.SetStatus(call->status, TF_RESOURCE_EXHAUSTED, "a kernel ran out of memory");
    longjmp(call->exit, 1);
}

static int find(const char *const *names, int count, const char *name) {
    for (int index = 0; index < count; index++) {
        if (names[index][0] == name[0] && strcmp(names[index], name) == 0) {
            return index;
        }
    }
    return -1;
}

double setting(Call *call, const char *name) {
    int index = find(call->node->setting_names, call->node->n_settings, name);
    REQUIRE(call, index >= 0, "the setting %s is missing", name);
    return call->node->settings[index];
}

int64_t integer_setting(Call *call, const char *name, int64_t least, int64_t most) {
    double value = setting(call, name);
    REQUIRE(call,
            value >= (double)least && value <= (double)most && value == (double)(int64_t)value,
            "%s is %g, not a whole number from %lld to %lld", name, value, (long long)least,
            (long long)most);
    return (int64_t)value;
}

static int type_set(int type) { return type > 0 && type < TF_RESOURCE ? 1 << type : 0; }

// The context keeps the memory alive. The handle must go, or no input could become an output.
static Tensor take(Call *call, TF_Tensor *handle, const char *name) {
    if (tf.GetCode(call->status) != TF_OK) {
        longjmp(call->exit, 1);
    }
    REQUIRE(call, handle, "%s cannot be read", name);
    Tensor tensor = {.data = tf.TensorData(handle),
                     .type = type_set(tf.TensorType(handle)),
                     .shape.rank = tf.NumDims(handle),
                     .name = name};
    for (int axis = 0; axis < smaller(tensor.shape.rank, MOST_AXES); axis++) {
        tensor.shape.axes[axis] = tf.Dim(handle, axis);
    }
    tf.DeleteTensor(handle);
    REQUIRE(call, tensor.shape.rank <= MOST_AXES, "%s has too many axes", name);
    tensor.size = axes_size(tensor.shape, 0, tensor.shape.rank);
    REQUIRE(call, tensor.size > 0 && tensor.data, "%s is empty", name);
    return tensor;
}

// TensorFlow calls this if someone still reads the old value of a variable that is to change.
static void copy_variable(TF_OpKernelContext *context, TF_Tensor *from, TF_Tensor *to) {
    (void)context;
    if (tf.TensorData(from)) {
        memcpy(tf.TensorData(to), tf.TensorData(from), tf.TensorByteSize(from));
    }
    tf.DeleteTensor(from);
    tf.DeleteTensor(to);
}

bool has_input(Call *call, const char *name) {
    return find(call->node->input_names, call->node->n_inputs, name) >= 0;
}

Tensor input(Call *call, const char *name, int types) {
    int number = find(call->node->input_names, call->node->n_inputs, name);
    REQUIRE(call, number >= 0, "the input %s is missing", name);
    bool is_variable = call->node->input_types[number] == TF_RESOURCE;
    TF_Tensor *handle = NULL;
    if (is_variable) {
        tf.GetInputTensorFromVariable(call->context, number, false, false, false, copy_variable,
                                      &handle, call->status);
    } else {
        tf.GetInput(call->context, number, &handle, call->status);
    }
    Tensor tensor = take(call, handle, name);
    REQUIRE(call, tensor.type & types, "%s has the wrong type", name);
    tensor.number = number;
    tensor.is_variable = is_variable;
    call->inputs_read |= 1U << number;
    return tensor;
}

Tensor input_of_rank(Call *call, const char *name, int types, int rank) {
    Tensor tensor = input(call, name, types);
    REQUIRE(call, tensor.shape.rank == rank, "%s has %d axes, not %d", name, tensor.shape.rank,
            rank);
    return tensor;
}

Tensor input_of_shape(Call *call, const char *name, int types, Shape shape) {
    Tensor tensor = input_of_rank(call, name, types, shape.rank);
    for (int axis = 0; axis < shape.rank; axis++) {
        REQUIRE(call, tensor.shape.axes[axis] == shape.axes[axis],
                "axis %d of %s has size %lld, not %lld", axis, name,
                (long long)tensor.shape.axes[axis], (long long)shape.axes[axis]);
    }
    return tensor;
}

Tensor input_of_size(Call *call, const char *name, int types, int64_t size) {
    Tensor tensor = input(call, name, types);
    REQUIRE(call, tensor.size == size, "%s has %lld elements, not %lld", name,
            (long long)tensor.size, (long long)size);
    return tensor;
}

Tensor optional_input(Call *call, const char *name, int types, int64_t size) {
    return has_input(call, name) ? input_of_size(call, name, types, size) : (Tensor){0};
}

bool wants_output(Call *call) { return call->n_outputs < call->node->n_outputs; }

Tensor output_over(Call *call, Tensor spent, int types, Shape shape) {
    REQUIRE(call, wants_output(call), "it has more outputs than were asked for");
    int number = call->n_outputs++;
    REQUIRE(call, type_set(call->node->output_types[number]) & types,
            "output %d has the wrong type", number);
    double size = 1;
    for (int axis = 0; axis < shape.rank; axis++) {
        size *= (double)shape.axes[axis];
    }
    if (size > (double)MOST_ELEMENTS) {
        out_of_memory(call);
    }
    int forwarded = -1;
    TF_Tensor *handle = tf.ForwardInputOrAllocateOutput(
        call->context, &spent.number, spent.data && !spent.is_variable, number, shape.axes,
        shape.rank, &forwarded, call->status);
    return take(call, handle, "an output");
}

Tensor output(Call *call, int types, Shape shape) {
    return output_over(call, (Tensor){0}, types, shape);
}

Tensor output_from(Call *call, Tensor source) {
    REQUIRE(call, source.data, "an input to copy is missing");
    Tensor result = output_over(call, source, source.type, source.shape);
    if (result.data != source.data) {
        copy_floats(floats(result), floats(source), source.size);
    }
    return result;
}

float *temporary(Call *call, int64_t floats) {
    REQUIRE(call, call->n_temporaries < MOST_TEMPORARIES, "it needs too many temporaries");
    void *memory = NULL;
    if (posix_memalign(&memory, CACHE_LINE, larger(floats, 1) * sizeof(float)) != 0) {
        out_of_memory(call);
    }
    call->temporaries[call->n_temporaries++] = memory;
    return memory;
}

int thread_count(Call *call) { return (int)integer_setting(call, "threads", 1, INT16_MAX); }

void run_tasks(Call *call, Task task, const void *job, int64_t count, int64_t scratch_floats) {
    if (!run_on_threads(thread_count(call), task, job, count, scratch_floats)) {
        out_of_memory(call);
    }
}

static void run_kernel(Call *call) {
    const Node *node = call->node;
    if (setjmp(call->exit)) {
        tf.OpKernelContext_Failure(call->context, call->status);
        return;
    }
    node->kernel(call);
    REQUIRE(call, !wants_output(call), "it has fewer outputs than were asked for");
    for (int number = 0; number < node->n_inputs; number++) {
        REQUIRE(call, call->inputs_read >> number & 1, "it has no use for %s",
                node->input_names[number]);
    }
}

static void compute(void *node, TF_OpKernelContext *context) {
    Call call = {.node = node, .context = context, .status = tf.NewStatus()};
    run_kernel(&call);
    for (int index = 0; index < call.n_temporaries; index++) {
        free(call.temporaries[index]);
    }
    tf.DeleteStatus(call.status);
}

// The length of a list attribute, or -1 if it is too long.
static int list_length(TF_OpKernelConstruction *graph, const char *name, TF_Status *status) {
    int32_t length = -1;
    int32_t bytes = 0;
    tf.OpKernelConstruction_GetAttrSize(graph, name, &length, &bytes, status);
    return length <= MOST_ARGUMENTS ? length : -1;
}

static bool read_signature(Node *node) {
    char *rest = NULL;
    const char *name = strtok_r(node->signature, " ", &rest);
#define MATCH(known)                                                                               \
    node->kernel = name && strcmp(name, #known) == 0 ? known##_kernel : node->kernel;
    KERNELS(MATCH)
#undef MATCH
    for (int index = 0; name && index < node->n_inputs; index++) {
        name = node->input_names[index] = strtok_r(NULL, " ", &rest);
    }
    for (int index = 0; name && index < node->n_settings; index++) {
        name = node->setting_names[index] = strtok_r(NULL, " ", &rest);
    }
    return node->kernel && name && !strtok_r(NULL, " ", &rest);
}

static bool read_node(Node *node, TF_OpKernelConstruction *graph, TF_Status *status) {
    node->n_inputs = list_length(graph, "input_types", status);
    node->n_outputs = list_length(graph, "output_types", status);
    node->n_settings = list_length(graph, "settings", status);
    if (node->n_inputs < 0 || node->n_outputs < 0 || node->n_settings < 0) {
        return false;
    }
    tf.OpKernelConstruction_GetAttrTypeList(graph, "input_types", node->input_types, node->n_inputs,
                                            status);
    tf.OpKernelConstruction_GetAttrTypeList(graph, "output_types", node->output_types,
                                            node->n_outputs, status);
    // They travel as the bits of doubles, since an attribute's own floats cannot hold every size.
    int64_t bits[MOST_ARGUMENTS] = {0};
    tf.OpKernelConstruction_GetAttrInt64List(graph, "settings", bits, node->n_settings, status);
    memcpy(node->settings, bits, sizeof bits);
    tf.OpKernelConstruction_GetAttrString(graph, "signature", node->signature, LONGEST_TEXT - 1,
                                          status);
    return read_signature(node);
}

static void *create(TF_OpKernelConstruction *graph) {
    TF_Status *status = tf.NewStatus();
    Node *node = calloc(1, sizeof(Node));
    if (!node || !read_node(node, graph, status)) {
        tf.SetStatus(status, TF_INVALID_ARGUMENT, "no kernel has this signature");
        tf.OpKernelConstruction_Failure(graph, status);
    }
    tf.DeleteStatus(status);
    return node;
}

// Registers the operation with the TensorFlow that `library` is a handle of.
// Gives null, or the name of the function that is missing or that failed.
__attribute__((visibility("default"))) const char *gptmesh_register(void *library,
                                                                    const char *operation) {
#define LOOK_UP(result, name, ...)                                                                 \
    *(void **)&tf.name = dlsym(library, "TF_" #name);                                              \
    if (!tf.name) {                                                                                \
        return "TF_" #name;                                                                        \
    }
    TENSORFLOW_FUNCTIONS(LOOK_UP)
#undef LOOK_UP
    TF_OpDefinitionBuilder *definition = tf.NewOpDefinitionBuilder(operation);
    tf.OpDefinitionBuilderAddInput(definition, "inputs: input_types");
    tf.OpDefinitionBuilderAddOutput(definition, "outputs: output_types");
    tf.OpDefinitionBuilderAddAttr(definition, "input_types: list(type)");
    tf.OpDefinitionBuilderAddAttr(definition, "output_types: list(type)");
    tf.OpDefinitionBuilderAddAttr(definition, "signature: string");
    tf.OpDefinitionBuilderAddAttr(definition, "settings: list(int)");
    tf.OpDefinitionBuilderSetShapeInferenceFunction(definition,
                                                    tf.ShapeInferenceContextSetUnknownShape);
    TF_Status *status = tf.NewStatus();
    const char *failed = "TF_RegisterOpDefinition";
    tf.RegisterOpDefinition(definition, status);
    if (tf.GetCode(status) == TF_OK) {
        tf.RegisterKernelBuilder(
            operation, tf.NewKernelBuilder(operation, "CPU", create, compute, free), status);
        failed = tf.GetCode(status) == TF_OK ? NULL : "TF_RegisterKernelBuilder";
    }
    tf.DeleteStatus(status);
    return failed;
}
