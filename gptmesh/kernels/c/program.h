// A program is a list of calls of kernels. It runs without TensorFlow, for any host that holds its
// inputs and outputs. kernels/program.py writes programs.
#pragma once

#include "call.h"

enum { LONGEST_MESSAGE = 512, VARIABLE = 1 << TF_RESOURCE };

// Values are numbered: the program's inputs, and then each call's results in turn.
typedef struct {
    int type;      // A set of one type, or VARIABLE.
    int last_call; // The last that reads it, or else the one that makes it.
    int output;    // Its number among the program's outputs, or -1.
} Value;

typedef struct {
    void (*kernel)(Call *);
    const char *label, *name;
    int n_inputs, n_settings, n_results, first_result;
    const char **input_names, **setting_names;
    const int64_t *inputs;
    const double *settings;
} Instruction;

typedef struct {
    int n_inputs, n_values, n_calls;
    Value *values;
    Instruction *calls;
    char *text;
    const char **words;
    int64_t *numbers;
} Program;

// `text` has words between spaces. For each call they are a label for traces, the kernel's name,
// the names of its inputs and the names of its settings. `numbers` are:
// - how many inputs and calls the program has, and each input's type as in tensorflow.h;
// - for each call: how many inputs, settings and results it has; the values that it reads; its
//   settings, as the bits of doubles; and its results' types;
// - the values that are the program's outputs. Each is a result, and is named once.
// Null if they are no program, or if memory ran out.
EXPORTED Program *gptmesh_read_program(const char *text, const int64_t *numbers, int64_t count);
EXPORTED void gptmesh_free_program(Program *program);

typedef struct Host Host;

// The memory that these give must last until the program ends. They give false if they fail.
struct Host {
    // Sets the data, type and shape. Axes beyond MOST_AXES are counted, and left out.
    bool (*input)(Host *host, int number, Tensor *tensor);
    // Sets the data, for that type and shape. It may be that of the input `spent`, unless -1.
    bool (*output)(Host *host, int number, int spent, Tensor *tensor);
};

typedef enum { FINISHED, REFUSED, OUT_OF_MEMORY, HOST_FAILED } Outcome;

// If a kernel refuses its call, `message` says why.
EXPORTED Outcome gptmesh_run_program(const Program *program, Host *host,
                                     char message[LONGEST_MESSAGE]);

// Until this is given -1, each call writes a line to the file: its label, and when it began and
// ended, in microseconds since 1970.
EXPORTED void gptmesh_trace_calls(int file);

INLINE int type_set(int64_t type) { return type > 0 && type <= TF_RESOURCE ? 1 << type : 0; }
