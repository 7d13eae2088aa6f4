// The one TensorFlow operation, whose attributes are a program. TensorFlow is that program's host.
#include <dlfcn.h>
#include <stdlib.h>

#include "arena.h"
#include "program.h"

static TensorFlow tf;

typedef struct {
    Host host;
    const Program *program;
    TF_OpKernelContext *context;
    TF_Status *status;
} Node;

// The context keeps the memory alive. The handle must go, or no input could become an output.
static bool take(Node *node, TF_Tensor *handle, Tensor *tensor) {
    if (tf.GetCode(node->status) != TF_OK || !handle) {
        return false;
    }
    tensor->data = tf.TensorData(handle);
    tensor->type = type_set(tf.TensorType(handle));
    tensor->shape.rank = tf.NumDims(handle);
    for (int axis = 0; axis < smaller(tensor->shape.rank, MOST_AXES); axis++) {
        tensor->shape.axes[axis] = tf.Dim(handle, axis);
    }
    tf.DeleteTensor(handle);
    return true;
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

static bool read_input(Host *host, int number, Tensor *tensor) {
    Node *node = (Node *)host;
    TF_Tensor *handle = NULL;
    if (node->program->values[number].type == VARIABLE) {
        tf.GetInputTensorFromVariable(node->context, number, false, false, false, copy_variable,
                                      &handle, node->status);
    } else {
        tf.GetInput(node->context, number, &handle, node->status);
    }
    return take(node, handle, tensor);
}

static bool make_output(Host *host, int number, int spent, Tensor *tensor) {
    Node *node = (Node *)host;
    int forwarded = -1;
    TF_Tensor *handle = tf.ForwardInputOrAllocateOutput(node->context, &spent, spent >= 0, number,
                                                        tensor->shape.axes, tensor->shape.rank,
                                                        &forwarded, node->status);
    return take(node, handle, tensor);
}

static void compute(void *program, TF_OpKernelContext *context) {
    Node node = {{read_input, make_output}, program, context, tf.NewStatus()};
    char message[LONGEST_MESSAGE] = "a kernel's tensor cannot be read";
    const Outcome outcome = gptmesh_run_program(program, &node.host, message);
    if (outcome == OUT_OF_MEMORY) {
        tf.SetStatus(node.status, TF_RESOURCE_EXHAUSTED, "a kernel ran out of memory");
    } else if (outcome != FINISHED && tf.GetCode(node.status) == TF_OK) {
        tf.SetStatus(node.status, TF_INVALID_ARGUMENT, message);
    }
    if (outcome != FINISHED) {
        tf.OpKernelContext_Failure(context, node.status);
    }
    tf.DeleteStatus(node.status);
}

static void *create(TF_OpKernelConstruction *graph) {
    TF_Status *status = tf.NewStatus();
    int32_t count = 0;
    int32_t length = 0;
    int32_t unused = 0;
    tf.OpKernelConstruction_GetAttrSize(graph, "numbers", &count, &unused, status);
    tf.OpKernelConstruction_GetAttrSize(graph, "text", &unused, &length, status);
    int64_t *numbers = calloc(count + 1, sizeof(int64_t));
    char *text = calloc(length + 1, 1);
    Program *program = NULL;
    if (numbers && text) {
        tf.OpKernelConstruction_GetAttrInt64List(graph, "numbers", numbers, count, status);
        tf.OpKernelConstruction_GetAttrString(graph, "text", text, length, status);
        program = gptmesh_read_program(text, numbers, count);
    }
    if (!program) {
        tf.SetStatus(status, TF_INVALID_ARGUMENT, "this is no program of known kernels");
        tf.OpKernelConstruction_Failure(graph, status);
    }
    free(numbers);
    free(text);
    tf.DeleteStatus(status);
    return program;
}

// A node ends with its session.
static void destroy(void *program) {
    gptmesh_free_program(program);
    free_idle_arenas();
}

// Registers the operation with the TensorFlow that `library` is a handle of.
// Gives null, or the name of the function that is missing or that failed.
EXPORTED const char *gptmesh_register(void *library, const char *operation) {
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
    tf.OpDefinitionBuilderAddAttr(definition, "text: string");
    tf.OpDefinitionBuilderAddAttr(definition, "numbers: list(int)");
    tf.OpDefinitionBuilderSetShapeInferenceFunction(definition,
                                                    tf.ShapeInferenceContextSetUnknownShape);
    TF_Status *status = tf.NewStatus();
    const char *failed = "TF_RegisterOpDefinition";
    tf.RegisterOpDefinition(definition, status);
    if (tf.GetCode(status) == TF_OK) {
        tf.RegisterKernelBuilder(
            operation, tf.NewKernelBuilder(operation, "CPU", create, compute, destroy), status);
        failed = tf.GetCode(status) == TF_OK ? NULL : "TF_RegisterKernelBuilder";
    }
    tf.DeleteStatus(status);
    return failed;
}
