// Sharing a kernel's tasks among threads. TensorFlow's C API does not lend out its own.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Any thread may run any task, so a result must not depend on which does. `scratch` is that
// thread's own, aligned to a cache line, and holds leftovers.
typedef void (*Task)(const void *job, int64_t index, float *scratch);

// Runs tasks 0 to `count` - 1, and returns when all are done. False if memory ran out.
bool run_on_threads(int threads, Task task, const void *job, int64_t count, int64_t scratch_floats);

// A moment's work for a helper that waits. `turn` counts from 0 after each of its runs of tasks.
// False if nothing is left.
typedef bool (*Errand)(const void *state, int member, int n_members, int64_t turn);

// The helpers of a thread have one errand for good. Gives its state, which starts as zeros, or null
// if memory ran out.
void *give_errand(Errand errand, int64_t state_bytes);

// In seconds, on a clock that never goes back.
double now(void);
