// The memory of a program's results and temporaries. Each calling thread has its own, which lasts
// from run to run, so equal runs use the same addresses and ask the system for nothing.
#pragma once

#include <stdint.h>

typedef struct Arena Arena;

// Null if memory ran out, here and below.
Arena *own_arena(void);
// Aligned to a cache line.
void *take_block(Arena *arena, int64_t bytes);
void return_block(Arena *arena, void *block, int64_t bytes);
