// The memory of a program's results and temporaries. An arena outlasts the run that borrows it,
// so equal runs use the same addresses and ask the system for nothing.
#pragma once

#include <stdint.h>

typedef struct Arena Arena;

// Null if memory ran out, here and below.
Arena *borrow_arena(void);
void return_arena(Arena *arena);
// Gives the memory of those that are not in use back to the system.
void free_idle_arenas(void);

// Aligned to a cache line.
void *take_block(Arena *arena, int64_t bytes);
void return_block(Arena *arena, void *block, int64_t bytes);
