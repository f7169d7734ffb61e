// What a kernel's library tells the stand-in driver about the kernel.
#pragma once

struct Range {
    char *start, *stop;
};

struct Entry {
    void (*run)(const unsigned long *arguments); // as one thread
    int threads;
    unsigned char sizes[64]; // of each parameter, and then 0
    Range shared, library;
};
