// What the stand-in for NVRTC gives as a cubin or as PTX, and the stand-in driver loads.
#pragma once

struct Image {
    int magic = MAGIC;
    int architecture;
    bool is_ptx;
    char library[1024]; // the path of the kernel's host build

    static constexpr int MAGIC = 0x656e616c;
    static constexpr int NVRTC_MAJOR = 12, NVRTC_MINOR = 99; // no real one shares its cache
};
