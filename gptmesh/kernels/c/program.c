// Reading a program, and finding how long each of its values is needed.
#include "program.h"

#include <stdlib.h>

typedef struct {
    const int64_t *number, *end;
    const char **word, **end_word;
} Reader;

// These two give the next `count`, or null if fewer are left.
static const int64_t *next_numbers(Reader *reader, int64_t count) {
    if (count < 0 || count > reader->end - reader->number) {
        return NULL;
    }
    reader->number += count;
    return reader->number - count;
}

static const char **next_words(Reader *reader, int64_t count) {
    if (count < 0 || count > reader->end_word - reader->word) {
        return NULL;
    }
    reader->word += count;
    return reader->word - count;
}

static bool read_call(Program *program, Reader *reader) {
    const int64_t *counts = next_numbers(reader, 3);
    const char **title = next_words(reader, 2);
    if (!counts || !title) {
        return false;
    }
    Instruction call = {.label = title[0], .name = title[1], .first_result = program->n_values};
    call.inputs = next_numbers(reader, call.n_inputs = (int)counts[0]);
    call.settings = (const double *)next_numbers(reader, call.n_settings = (int)counts[1]);
    const int64_t *types = next_numbers(reader, call.n_results = (int)counts[2]);
    call.input_names = next_words(reader, call.n_inputs);
    call.setting_names = next_words(reader, call.n_settings);
#define MATCH(known) call.kernel = strcmp(call.name, #known) == 0 ? known##_kernel : call.kernel;
    KERNELS(MATCH)
#undef MATCH
    if (!call.kernel || !call.inputs || !call.settings || !types || !call.input_names ||
        !call.setting_names) {
        return false;
    }
    for (int index = 0; index < call.n_inputs; index++) {
        if (call.inputs[index] < 0 || call.inputs[index] >= program->n_values) {
            return false;
        }
        program->values[call.inputs[index]].last_call = program->n_calls;
    }
    for (int index = 0; index < call.n_results; index++) {
        program->values[program->n_values++] =
            (Value){type_set(types[index]), program->n_calls, -1};
    }
    program->calls[program->n_calls++] = call;
    return true;
}

static bool read_all(Program *program, Reader *reader) {
    const int64_t *counts = next_numbers(reader, 2);
    const int64_t *types = counts ? next_numbers(reader, counts[0]) : NULL;
    if (!types) {
        return false;
    }
    for (; program->n_inputs < counts[0]; program->n_inputs++) {
        program->values[program->n_values++] = (Value){type_set(types[program->n_inputs]), -1, -1};
    }
    while (program->n_calls < counts[1]) {
        if (!read_call(program, reader)) {
            return false;
        }
    }
    for (int output = 0; reader->number < reader->end; output++) {
        const int64_t value = *reader->number++;
        if (value < program->n_inputs || value >= program->n_values ||
            program->values[value].output >= 0) {
            return false;
        }
        program->values[value].output = output;
    }
    return reader->word == reader->end_word;
}

Program *gptmesh_read_program(const char *text, const int64_t *numbers, int64_t count) {
    Program *program = count > 0 && count < INT32_MAX ? calloc(1, sizeof(Program)) : NULL;
    if (!program) {
        return NULL;
    }
    // Each value takes one of the numbers, each call three, and each word two characters.
    program->values = malloc(count * sizeof(Value));
    program->calls = malloc((count / 3 + 1) * sizeof(Instruction));
    program->words = (const char **)malloc((strlen(text) / 2 + 1) * sizeof(char *));
    program->numbers = malloc(count * sizeof(int64_t));
    program->text = strdup(text);
    if (program->values && program->calls && program->words && program->numbers && program->text) {
        memcpy(program->numbers, numbers, count * sizeof(int64_t));
        Reader reader = {program->numbers, program->numbers + count, program->words,
                         program->words};
        char *rest = NULL;
        for (const char *word = strtok_r(program->text, " ", &rest); word;
             word = strtok_r(NULL, " ", &rest)) {
            *reader.end_word++ = word;
        }
        if (read_all(program, &reader)) {
            return program;
        }
    }
    gptmesh_free_program(program);
    return NULL;
}

void gptmesh_free_program(Program *program) {
    if (program) {
        free(program->values);
        free(program->calls);
        free((void *)program->words);
        free(program->numbers);
        free(program->text);
        free(program);
    }
}
