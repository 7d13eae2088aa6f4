// Running a program: what each call sees, and where its results lie.
//
// A result that leaves the program is in its host's memory. Any other is in the arena until its
// last reader has run.
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

#include "arena.h"
#include "program.h"

enum { MOST_TEMPORARIES = 8 };
// Sizes up to this can be multiplied by small factors, and never overflow.
static const int64_t MOST_ELEMENTS = INT64_C(1) << 48;

static atomic_int trace_file = -1;

typedef struct {
    void *start;
    int64_t bytes;
} Block;

// A value in one run. Several may lie in the memory that was taken for one of them, their owner.
typedef struct {
    Tensor tensor;
    int owner;
    int n_users; // Of an owner: how many values in its memory are still needed.
    Block block; // Of an owner, if that memory is the arena's.
    int read_by; // One more than the number of the last call that asked for it.
} Held;

struct Call {
    const Program *program;
    const Instruction *instruction;
    int number, n_results, n_temporaries;
    Host *host;
    Arena *arena;
    Held *held;
    Block temporaries[MOST_TEMPORARIES];
    char *message;
    Outcome outcome;
    jmp_buf exit;
};

__attribute__((noreturn)) static void fail(Call *call, Outcome outcome) {
    call->outcome = outcome;
    longjmp(call->exit, 1);
}

void refuse(Call *call, const char *format, ...) {
    int length = snprintf(call->message, LONGEST_MESSAGE, "kernel %s: ", call->instruction->name);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(call->message + length, LONGEST_MESSAGE - length, format, arguments);
    va_end(arguments);
    fail(call, REFUSED);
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
    int index = find(call->instruction->setting_names, call->instruction->n_settings, name);
    REQUIRE(call, index >= 0, "the setting %s is missing", name);
    return call->instruction->settings[index];
}

int64_t integer_setting(Call *call, const char *name, int64_t least, int64_t most) {
    double value = setting(call, name);
    REQUIRE(call,
            value >= (double)least && value <= (double)most && value == (double)(int64_t)value,
            "%s is %g, not a whole number from %lld to %lld", name, value, (long long)least,
            (long long)most);
    return (int64_t)value;
}

Shape with_axes_of_settings(Call *call, Shape shape) {
    const int64_t n_axes = integer_setting(call, "n_axes", 0, MOST_AXES - shape.rank);
    char name[] = "axis_0";
    for (int axis = 0; axis < n_axes; axis++) {
        name[sizeof name - 2] = (char)('0' + axis);
        shape.axes[shape.rank++] = integer_setting(call, name, -1, MOST_ELEMENTS);
    }
    return shape;
}

int input_count(Call *call) { return call->instruction->n_inputs; }

bool has_input(Call *call, const char *name) {
    return find(call->instruction->input_names, input_count(call), name) >= 0;
}

Tensor input_at(Call *call, int index, int types) {
    const int value = (int)call->instruction->inputs[index];
    const char *name = call->instruction->input_names[index];
    Held *held = &call->held[value];
    Tensor *tensor = &held->tensor;
    if (!tensor->data) {
        if (!call->host->input(call->host, value, tensor)) {
            fail(call, HOST_FAILED);
        }
        REQUIRE(call, tensor->shape.rank <= MOST_AXES, "%s has too many axes", name);
        tensor->size = axes_size(tensor->shape, 0, tensor->shape.rank);
        REQUIRE(call, tensor->size > 0 && tensor->data, "%s is empty", name);
        tensor->is_variable = call->program->values[value].type == VARIABLE;
        tensor->value = held->owner = value;
        held->n_users = 1;
    }
    REQUIRE(call, tensor->type & types, "%s has the wrong type", name);
    held->read_by = call->number + 1;
    return *tensor;
}

Tensor input(Call *call, const char *name, int types) {
    int index = find(call->instruction->input_names, input_count(call), name);
    REQUIRE(call, index >= 0, "the input %s is missing", name);
    return input_at(call, index, types);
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

bool wants_output(Call *call) { return call->n_results < call->instruction->n_results; }

static Block take(Call *call, int64_t bytes) {
    Block block = {take_block(call->arena, bytes), bytes};
    if (!block.start) {
        fail(call, OUT_OF_MEMORY);
    }
    return block;
}

// The next result, which has no memory yet.
static Held *next_result(Call *call, int types, Shape shape) {
    REQUIRE(call, wants_output(call), "it has more outputs than were asked for");
    const int value = call->instruction->first_result + call->n_results;
    const int type = call->program->values[value].type;
    REQUIRE(call, type & types & ~VARIABLE, "output %d has the wrong type", call->n_results);
    if (shape_size(shape) > (double)MOST_ELEMENTS) {
        fail(call, OUT_OF_MEMORY);
    }
    const int64_t size = axes_size(shape, 0, shape.rank);
    REQUIRE(call, size > 0, "output %d is empty", call->n_results);
    call->n_results++;
    call->held[value] = (Held){{NULL, type, shape, size, value, false}, value, .n_users = 1};
    return &call->held[value];
}

static Tensor share(Call *call, Held *result, Tensor source, int64_t first) {
    result->owner = call->held[source.value].owner;
    call->held[result->owner].n_users++;
    result->tensor.data = (char *)source.data + first * element_bytes(source.type);
    return result->tensor;
}

// Whether this call alone still reads that memory, and does so under one name.
static bool is_last_use(Call *call, Tensor x) {
    int n_names = 0;
    for (int index = 0; index < input_count(call); index++) {
        n_names += call->instruction->inputs[index] == x.value;
    }
    return n_names == 1 && call->program->values[x.value].last_call == call->number &&
           call->held[call->held[x.value].owner].n_users == 1 && !x.is_variable;
}

Tensor output_over(Call *call, Tensor spent, int types, Shape shape) {
    Held *result = next_result(call, types, shape);
    Tensor *tensor = &result->tensor;
    const bool fits = spent.data && spent.type == tensor->type && spent.size == tensor->size &&
                      is_last_use(call, spent);
    const int output = call->program->values[tensor->value].output;
    if (output >= 0) {
        const bool is_input = fits && spent.value < call->program->n_inputs;
        if (!call->host->output(call->host, output, is_input ? spent.value : -1, tensor)) {
            fail(call, HOST_FAILED);
        }
    } else if (fits && call->held[call->held[spent.value].owner].block.start) {
        share(call, result, spent, 0);
    } else {
        result->block = take(call, tensor->size * element_bytes(tensor->type));
        tensor->data = result->block.start;
    }
    return *tensor;
}

Tensor output(Call *call, int types, Shape shape) {
    return output_over(call, (Tensor){0}, types, shape);
}

static Tensor copy_of(Call *call, Tensor source, int64_t first, Shape shape) {
    Tensor result = output_over(call, source, source.type, shape);
    const int64_t bytes = element_bytes(source.type);
    if (result.data != source.data) {
        memcpy(result.data, (char *)source.data + first * bytes, result.size * bytes);
    }
    return result;
}

Tensor output_from(Call *call, Tensor source) {
    REQUIRE(call, source.data, "an input to copy is missing");
    return copy_of(call, source, 0, source.shape);
}

void output_part(Call *call, Tensor source, int64_t first, Shape shape) {
    const int value = call->instruction->first_result + call->n_results;
    if (!wants_output(call) || call->program->values[value].output >= 0) {
        copy_of(call, source, first, shape);
    } else {
        share(call, next_result(call, source.type, shape), source, first);
    }
}

float *temporary(Call *call, int64_t floats) {
    REQUIRE(call, call->n_temporaries < MOST_TEMPORARIES, "it needs too many temporaries");
    const Block block = take(call, larger(floats, 1) * (int64_t)sizeof(float));
    call->temporaries[call->n_temporaries++] = block;
    return block.start;
}

int thread_count(Call *call) { return (int)integer_setting(call, "threads", 1, INT16_MAX); }

void run_tasks(Call *call, Task task, const void *job, int64_t count, int64_t scratch_floats) {
    if (!run_on_threads(thread_count(call), task, job, count, scratch_floats)) {
        fail(call, OUT_OF_MEMORY);
    }
}

static void give_back(Call *call, Block *block) {
    if (block->start) {
        return_block(call->arena, block->start, block->bytes);
        block->start = NULL;
    }
}

static void free_temporaries(Call *call) {
    while (call->n_temporaries > 0) {
        give_back(call, &call->temporaries[--call->n_temporaries]);
    }
}

static void release_if_done(Call *call, int64_t value) {
    Held *held = &call->held[value];
    if (held->tensor.data && call->program->values[value].last_call == call->number) {
        held->tensor.data = NULL;
        if (--call->held[held->owner].n_users == 0) {
            give_back(call, &call->held[held->owner].block);
        }
    }
}

static long long microseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * 1000000LL + time.tv_nsec / 1000;
}

static void run_call(Call *call) {
    const Instruction *instruction = call->instruction = &call->program->calls[call->number];
    const int trace = trace_file;
    const long long start = trace >= 0 ? microseconds() : 0;
    call->n_results = 0;
    instruction->kernel(call);
    REQUIRE(call, !wants_output(call), "it has fewer outputs than were asked for");
    for (int index = 0; index < instruction->n_inputs; index++) {
        REQUIRE(call, call->held[instruction->inputs[index]].read_by == call->number + 1,
                "it has no use for %s", instruction->input_names[index]);
        release_if_done(call, instruction->inputs[index]);
    }
    for (int index = 0; index < instruction->n_results; index++) {
        release_if_done(call, instruction->first_result + index);
    }
    free_temporaries(call);
    if (trace >= 0) {
        dprintf(trace, "%s %lld %lld\n", instruction->label, start, microseconds());
    }
}

static void run_calls(Call *call) {
    if (setjmp(call->exit)) {
        free_temporaries(call);
        for (int value = 0; value < call->program->n_values; value++) {
            give_back(call, &call->held[value].block);
        }
        return;
    }
    for (; call->number < call->program->n_calls; call->number++) {
        run_call(call);
    }
}

Outcome gptmesh_run_program(const Program *program, Host *host, char message[LONGEST_MESSAGE]) {
    Call call = {.program = program, .host = host, .arena = borrow_arena(), .message = message};
    const int64_t bytes = (program->n_values + 1) * (int64_t)sizeof(Held);
    if (!call.arena) {
        return OUT_OF_MEMORY;
    }
    call.held = take_block(call.arena, bytes);
    if (call.held) {
        memset(call.held, 0, bytes);
        run_calls(&call);
        return_block(call.arena, call.held, bytes);
    }
    return_arena(call.arena);
    return call.held ? call.outcome : OUT_OF_MEMORY;
}

void gptmesh_trace_calls(int file) { trace_file = file; }
