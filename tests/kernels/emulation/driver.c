// A host for programs of kernels that needs no TensorFlow, so that an emulator can run it.
// It answers requests on stdin, as driver.py writes them, until that closes.
//
// A request is a program's text, its numbers and its input tensors. An answer is a message, which
// is empty if all went well, and then the output tensors. A tensor is its axes and its
// elements. Every such part is a count of bytes, and then those bytes.
#include <stdio.h>
#include <stdlib.h>

#include "program.h"

typedef struct {
    Host host;
    Tensor *inputs, *outputs;
} Request;

static void *allocate(int64_t bytes) {
    void *memory = calloc(bytes + 1, 1); // A text ends with that zero.
    if (!memory) {
        abort();
    }
    return memory;
}

static void *read_part(int64_t *bytes) {
    if (fread(bytes, sizeof *bytes, 1, stdin) != 1) {
        exit(0);
    }
    void *part = allocate(*bytes);
    if (fread(part, 1, *bytes, stdin) != (size_t)*bytes) {
        abort();
    }
    return part;
}

static void write_part(const void *part, int64_t bytes) {
    if (fwrite(&bytes, sizeof bytes, 1, stdout) != 1 ||
        fwrite(part, 1, bytes, stdout) != (size_t)bytes) {
        abort();
    }
}

static Tensor read_tensor(int type) {
    int64_t bytes = 0;
    int64_t *axes = read_part(&bytes);
    Tensor tensor = {.type = type, .shape.rank = (int)(bytes / sizeof *axes)};
    memcpy(tensor.shape.axes, axes, smaller(bytes, sizeof tensor.shape.axes));
    free(axes);
    tensor.data = read_part(&bytes);
    return tensor;
}

static bool give_input(Host *host, int number, Tensor *tensor) {
    *tensor = ((Request *)host)->inputs[number];
    return true;
}

// It takes over an input wherever it may, and fills new memory with NaNs, which no test overlooks.
static bool give_output(Host *host, int number, int spent, Tensor *tensor) {
    Request *request = (Request *)host;
    if (spent >= 0) {
        tensor->data = request->inputs[spent].data;
        request->inputs[spent].data = NULL;
    } else {
        const int64_t bytes = tensor->size * element_bytes(tensor->type);
        tensor->data = memset(allocate(bytes), 0xFF, bytes);
    }
    request->outputs[number] = *tensor;
    return true;
}

static void answer(const Program *program, int64_t n_inputs, const int64_t *input_types) {
    const int64_t n_tensors = program ? program->n_values : n_inputs;
    Tensor *tensors = allocate(n_tensors * (int64_t)sizeof(Tensor));
    for (int64_t index = 0; index < n_inputs; index++) {
        tensors[index] = read_tensor(type_set(input_types[index]));
    }
    Request request = {{give_input, give_output}, tensors, tensors + n_inputs};
    char message[LONGEST_MESSAGE] = "memory ran out, or this is no program of known kernels";
    const bool finished =
        program && gptmesh_run_program(program, &request.host, message) == FINISHED;
    write_part(message, finished ? 0 : (int64_t)strlen(message));
    for (const Tensor *x = request.outputs; finished && x < tensors + n_tensors && x->data; x++) {
        write_part(x->shape.axes, x->shape.rank * (int64_t)sizeof(int64_t));
        write_part(x->data, x->size * element_bytes(x->type));
    }
    for (int64_t index = 0; index < n_tensors; index++) {
        free(tensors[index].data);
    }
    free(tensors);
}

// As TensorFlow's threads do.
static void flush_denormals(void) {
#if defined(__aarch64__)
    __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1U << 24);
#else
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040U);
#endif
}

int main(void) {
    flush_denormals();
    while (fflush(stdout) == 0) {
        int64_t bytes = 0;
        char *text = read_part(&bytes);
        int64_t *numbers = read_part(&bytes);
        Program *program = gptmesh_read_program(text, numbers, bytes / (int64_t)sizeof *numbers);
        answer(program, numbers[0], numbers + 2);
        gptmesh_free_program(program);
        free(numbers);
        free(text);
    }
    return 1;
}
