// A stand-in for NVRTC, which builds a kernel for the emulated lanes with g++.
//
// FOLDER keeps the builds, and COMPILE is the command that makes one: standin.py defines both.
#pragma GCC visibility push(default)
#include <nvrtc.h>
#pragma GCC visibility pop
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <string>

#include "image.h"

struct _nvrtcProgram {
    std::string source, log;
    Image image;
};

static const int ARCHITECTURES[] = {50, 52, 60, 61, 70, 75, 80, 86, 89, 90, 100, 120};

static bool build(nvrtcProgram program, const std::string &library, const std::string &text) {
    std::string own = library + "." + std::to_string(gettid());
    std::ofstream(own + ".cpp") << "#line 1 \"" << library << ".cpp\"\n" << text;
    std::string command = COMPILE " -x c++ '" + own + ".cpp' -o '" + own + "' 2>'" + own + ".log'";
    bool built = system(command.c_str()) == 0;
    program->log = (std::stringstream() << std::ifstream(own + ".log").rdbuf()).str();
    std::filesystem::remove(own + ".log");
    std::filesystem::rename(own + ".cpp", library + ".cpp");
    if (built) std::filesystem::rename(own, library);
    return built;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char *const *options) {
    std::set<std::string> given(options, options + count);
    Image &image = program->image;
    for (int known : ARCHITECTURES)
        for (std::string kind : {"sm_", "compute_"})
            if (given.erase("--gpu-architecture=" + kind + std::to_string(known)))
                image.architecture = known, image.is_ptx = kind != "sm_";
    // The host build's arithmetic is that of these options, and of no others.
    std::set<std::string> exact{"--fmad=false", "--prec-div=true", "--prec-sqrt=true",
                                "--ftz=false"};
    if (!image.architecture || given != exact) return NVRTC_ERROR_INVALID_OPTION;

    const std::string &source = program->source;
    size_t name = source.find("#define KERNEL_") + strlen("#define KERNEL_");
    // From sm_80 on, the lane layer has one path.
    std::string text = "#define __CUDA_ARCH__ " +
                       std::to_string(10 * std::min(image.architecture, 80)) +
                       "\n#include \"prelude.h\"\n" + source + "\nEXPORT(" +
                       source.substr(name, source.find(' ', name) - name) + ")\n";
    std::string library = FOLDER "/" + std::to_string(std::hash<std::string>()(text));
    snprintf(image.library, sizeof image.library, "%s", library.c_str());
    bool built = std::filesystem::exists(library) || build(program, library, text);
    return built ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram *program, const char *source, const char *, int,
                               const char *const *, const char *const *) {
    *program = new _nvrtcProgram{source, "", {}};
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program) { return delete *program, NVRTC_SUCCESS; }

nvrtcResult nvrtcVersion(int *major, int *minor) {
    return *major = Image::NVRTC_MAJOR, *minor = Image::NVRTC_MINOR, NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int *count) {
    return *count = std::size(ARCHITECTURES), NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int *known) {
    return memcpy(known, ARCHITECTURES, sizeof ARCHITECTURES), NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t *size) {
    return *size = program->log.size() + 1, NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char *log) {
    return strcpy(log, program->log.c_str()), NVRTC_SUCCESS;
}

// As in the real one, a virtual architecture has no cubin, and a real one has PTX too.
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t *size) {
    return *size = program->image.is_ptx ? 0 : sizeof(Image), NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char *cubin) {
    return memcpy(cubin, &program->image, program->image.is_ptx ? 0 : sizeof(Image)), NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram, size_t *size) {
    return *size = sizeof(Image), NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetPTX(nvrtcProgram program, char *ptx) {
    Image image = program->image;
    image.is_ptx = true;
    return memcpy(ptx, &image, sizeof image), NVRTC_SUCCESS;
}

const char *nvrtcGetErrorString(nvrtcResult result) {
    return result == NVRTC_ERROR_INVALID_OPTION ? "NVRTC_ERROR_INVALID_OPTION"
                                                : "NVRTC_ERROR_COMPILATION";
}
