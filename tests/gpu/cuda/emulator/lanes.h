// An emulated GPU's memory and kernels, as the stand-in driver sees them. One caller at a time.
#pragma once

#include <cstdint>
#include <string>

#include "entry.h"

// The last accesses to a byte. Time advances at each barrier, group and launch.
struct History {
    uint32_t written_at, read_at;
    uint16_t writer, reader;
};

// Bytes that kernels have read from an allocation since start_counting().
struct Reads {
    long first, again_in_group, again_elsewhere;
};

struct Allocation {
    char *start;
    size_t size;
    const void *owner;
    History *history;
    Reads reads;
};

struct Fault {
    enum { none, stray, misaligned, other } kind;
    std::string message;
};

Allocation &allocate(size_t size, const void *owner); // full of NaNs, and aligned to only 256
void release(Allocation &allocation);                 // its addresses are never used again
Allocation *find_allocation(const void *start, size_t size);
void start_counting();

// Groups, and the threads in them, run in a shuffled order. The first fault ends the launch.
Fault run_kernel(const Entry &entry, unsigned groups_x, unsigned groups_y,
                 const unsigned long *arguments, const void *owner);
