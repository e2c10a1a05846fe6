// Stands in for the few files that the kernel keeps for an RDMA device and that UCX will not do without. It is
// preloaded, since UCX loads libibverbs too late for that library to interpose. Every child process loads it too, so it
// needs only libc, and does nothing until a program that has loaded the shim names one of these files.

#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <memory>
#include <string_view>

extern "C" int rpdk_numa_node(ibv_context* context);  // The shim's own.

#define RPDK_SHIM(function) reinterpret_cast<decltype(&(function))>(dlsym(library_, #function))

namespace {

constexpr std::string_view node_folder = "/dev/infiniband/";
constexpr std::string_view attribute_folder = "/sys/class/infiniband/";

/// The devices of the shim, or none if the program has not loaded it.
class Shim {
public:
    using Context = std::unique_ptr<ibv_context, int (*)(ibv_context*)>;

    Shim() noexcept {
        if (library_ != nullptr && RPDK_SHIM(rpdk_numa_node) != nullptr) {
            devices_ = RPDK_SHIM(ibv_get_device_list)(nullptr);
        }
    }
    Shim(const Shim&) = delete;
    Shim& operator=(const Shim&) = delete;
    ~Shim() {
        if (devices_ != nullptr) { RPDK_SHIM(ibv_free_device_list)(devices_); }
        if (library_ != nullptr) { dlclose(library_); }
    }

    template <class Field>
    [[nodiscard]] ibv_device* find(Field field, std::string_view value) const noexcept {
        for (ibv_device** device = devices_; device != nullptr && *device != nullptr; ++device) {
            if (*device->*field == value) { return *device; }
        }
        return nullptr;
    }

    [[nodiscard]] int numa_node(ibv_device* device) const noexcept {
        const Context context = open(device);
        return context ? RPDK_SHIM(rpdk_numa_node)(context.get()) : -1;
    }

    /// In the kernel's words, or null for an empty entry.
    [[nodiscard]] const char* gid_type(ibv_device* device, unsigned port, unsigned index) const noexcept {
        const Context context = open(device);
        ibv_gid_entry entry{};
        if (!context || RPDK_SHIM(_ibv_query_gid_ex)(context.get(), port, index, &entry, 0, sizeof entry) != 0) {
            return nullptr;
        }
        return entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2" : "IB/RoCE v1";
    }

private:
    Context open(ibv_device* device) const noexcept {
        return {RPDK_SHIM(ibv_open_device)(device), RPDK_SHIM(ibv_close_device)};
    }

    void* library_ = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD);
    ibv_device** devices_ = nullptr;
};

/// The rest of `path`, or null if it is not in `folder`.
const char* within(std::string_view folder, const char* path) noexcept {
    return path != nullptr && std::strncmp(path, folder.data(), folder.size()) == 0 ? path + folder.size() : nullptr;
}

/// UCX asks only that a device's node be a character device which it may read and write.
const char* redirect_node(const char* path) noexcept {
    const char* node = within(node_folder, path);
    return node != nullptr && Shim{}.find(&ibv_device::dev_name, node) != nullptr ? "/dev/null" : path;
}

template <class Value>
int nameless_file(int flags, const char* format, Value value) noexcept {
    const int file = memfd_create("rpdk-sysfs", (flags & O_CLOEXEC) != 0 ? MFD_CLOEXEC : 0);
    if (file >= 0) {
        dprintf(file, format, value);
        lseek(file, 0, SEEK_SET);
    }
    return file;
}

int refuse(int code) noexcept {
    errno = code;
    return -1;
}

/// What is not here is absent. That includes gid_attrs/ndevs, as no interface of the kernel's carries our GIDs.
int open_attribute(const Shim& shim, ibv_device* device, const char* attribute, int flags) noexcept {
    if ((flags & O_ACCMODE) != O_RDONLY) { return refuse(EACCES); }
    if (std::strcmp(attribute, "/device/numa_node") == 0) {
        return nameless_file(flags, "%d\n", shim.numa_node(device));
    }
    if (std::strcmp(attribute, "/device/local_cpus") == 0) {
        const int node = shim.numa_node(device);
        if (node < 0) { return refuse(ENOENT); }  // UCX then takes every CPU to be near.
        char cpu_map[64];
        std::snprintf(cpu_map, sizeof cpu_map, "/sys/devices/system/node/node%d/cpumap", node);
        return openat(AT_FDCWD, cpu_map, flags, 0);
    }
    unsigned port = 0;
    unsigned index = 0;
    char excess = 0;
    if (std::sscanf(attribute, "/ports/%3u/gid_attrs/types/%5u%c", &port, &index, &excess) == 2) {
        if (const char* type = shim.gid_type(device, port, index)) { return nameless_file(flags, "%s\n", type); }
    }
    return refuse(ENOENT);
}

}  // namespace

// Each passes on to its *at() twin, which needs no dlsym() and so is safe in allocators and signal handlers.
extern "C" {

int open(const char* file, int oflag, ...) {
    if (const char* name = within(attribute_folder, file)) {
        const char* attribute = strchrnul(name, '/');
        const Shim shim;
        if (ibv_device* device = shim.find(&ibv_device::name, {name, attribute})) {
            return open_attribute(shim, device, attribute, oflag);
        }
    }
    va_list arguments;
    va_start(arguments, oflag);
    const mode_t mode = (oflag & O_CREAT) != 0 || (oflag & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    return openat(AT_FDCWD, file, oflag, mode);
}

[[gnu::alias("open")]] int open64(const char* file, int oflag, ...);

int stat(const char* file, struct stat* buf) noexcept { return fstatat(AT_FDCWD, redirect_node(file), buf, 0); }

int stat64(const char* file, struct stat64* buf) noexcept { return fstatat64(AT_FDCWD, redirect_node(file), buf, 0); }

int access(const char* name, int type) noexcept { return faccessat(AT_FDCWD, redirect_node(name), type, 0); }
}
