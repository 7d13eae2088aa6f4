// Sharing a kernel's tasks among threads. TensorFlow's C API does not lend out its own.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Any thread may run any task, so a result must not depend on which does. `scratch` is that
// thread's own, aligned to a cache line, and holds leftovers.
typedef void (*Task)(const void *job, int64_t index, float *scratch);

// Runs tasks 0 to `count` - 1, and returns when all are done. False if memory ran out.
bool run_on_threads(int threads, Task task, const void *job, int64_t count, int64_t scratch_floats);

// In seconds, on a clock that never goes back.
double now(void);
