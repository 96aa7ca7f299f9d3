/* Simulates an unusual server build on a stock server. SHIM_VARIANT selects the variant.
 *
 * Loaded as a module, this loads REAL_MODULE and overrides some of its API functions.
 * Preloaded, it offsets the server's wall and monotonic clocks by the two numbers of seconds in the
 * file "clock". */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static long read_clock_offset(int is_monotonic) {
    int saved_errno = errno;
    char text[64] = {0}, *rest;
    int file = open("clock", O_RDONLY);
    if (file >= 0) {
        if (read(file, text, sizeof text - 1) < 0) abort();
        close(file);
    }
    errno = saved_errno;
    long wall = strtol(text, &rest, 10);
    return is_monotonic ? atol(rest) : wall;
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    int status = syscall(SYS_clock_gettime, clock, now);
    if (status == 0 && clock == CLOCK_MONOTONIC) now->tv_sec += read_clock_offset(1);
    return status;
}

int gettimeofday(struct timeval *restrict now, void *restrict zone) {
    (void)zone;
    struct timespec real;
    clock_gettime(CLOCK_REALTIME, &real);
    now->tv_sec = real.tv_sec + read_clock_offset(0);
    now->tv_usec = real.tv_nsec / 1000;
    return 0;
}

static int (*get_api)(const char *, void **);

static void *get_real_function(const char *name) {
    void *function = NULL;
    get_api(name, &function);
    return function;
}

#define REAL(name, type) ((type)get_real_function("RedisModule_" #name))

/* "align": every block lies 8 bytes past a multiple of 16. The module also frees blocks that the
 * server allocated, so ours carry a magic number. */
static const uint64_t MAGIC = 0x6f64645f626c6f63;

typedef struct {
    void *outer;
    size_t size;
    uint64_t magic;
} Header;

static void *shim_alloc(size_t size) {
    char *outer = REAL(Alloc, void *(*)(size_t))(size + sizeof(Header) + 16);
    Header *header = (Header *)(outer + (uintptr_t)outer % 16);
    *header = (Header){outer, size, MAGIC};
    return header + 1;
}

static void shim_free(void *block) {
    Header *header = (Header *)block - 1;
    if ((uintptr_t)block % 16 == 8 && header->magic == MAGIC) {
        header->magic = 0;
        block = header->outer;
    }
    REAL(Free, void (*)(void *))(block);
}

static void *shim_realloc(void *block, size_t size) {
    size_t old = ((Header *)block - 1)->size;
    void *new = memcpy(shim_alloc(size), block, old < size ? old : size);
    shim_free(block);
    return new;
}

/* "layout": a key's fourth field is not its value. Only what counters need is wrapped. */
typedef struct {
    uintptr_t invalid_pointers[4];
    void *key;
} Handle;

static void *unwrap_key(Handle *handle) { return handle ? handle->key : NULL; }

static void *shim_open(void *ctx, void *name, int mode) {
    void *key = REAL(OpenKey, void *(*)(void *, void *, int))(ctx, name, mode);
    Handle handle = {{8, 8, 8, 8}, key};
    return key ? memcpy(malloc(sizeof handle), &handle, sizeof handle) : NULL;
}

static void shim_close(Handle *handle) {
    REAL(CloseKey, void (*)(void *))(unwrap_key(handle));
    free(handle);
}

static int shim_type(Handle *handle) { return REAL(KeyType, int (*)(void *))(unwrap_key(handle)); }

static char *shim_bytes(Handle *handle, size_t *len, int mode) {
    return REAL(StringDMA, char *(*)(void *, size_t *, int))(unwrap_key(handle), len, mode);
}

/* "reply": an integer reply has a type on which the redis-module crate panics. */
static int shim_reply_type(void *reply) {
    const int integer = 2, unknown_type = 99;
    int type = REAL(CallReplyType, int (*)(void *))(reply);
    return type == integer ? unknown_type : type;
}

static const struct {
    const char *variant, *name;
    void *function;
} OVERRIDES[] = {
    {"align", "RedisModule_Alloc", shim_alloc},
    {"align", "RedisModule_Free", shim_free},
    {"align", "RedisModule_Realloc", shim_realloc},
    {"layout", "RedisModule_OpenKey", shim_open},
    {"layout", "RedisModule_CloseKey", shim_close},
    {"layout", "RedisModule_KeyType", shim_type},
    {"layout", "RedisModule_StringDMA", shim_bytes},
    {"reply", "RedisModule_CallReplyType", shim_reply_type},
};

/* A variant that names an API function makes that function unavailable. */
static int shim_get_api(const char *name, void **function) {
    const char *variant = getenv("SHIM_VARIANT");
    if (strcmp(variant, name) == 0) return 1;
    for (size_t i = 0; i < sizeof OVERRIDES / sizeof *OVERRIDES; i++) {
        if (strcmp(OVERRIDES[i].variant, variant) == 0 && strcmp(OVERRIDES[i].name, name) == 0) {
            *function = OVERRIDES[i].function;
            return 0;
        }
    }
    return get_api(name, function);
}

/* The first field of a context is the API lookup function. */
int RedisModule_OnLoad(void **ctx, void **argv, int argc) {
    void *module = dlopen(getenv("REAL_MODULE"), RTLD_NOW);
    int (*load)(void **, void **, int) = dlsym(module, "RedisModule_OnLoad");
    get_api = ctx[0];
    ctx[0] = shim_get_api;
    return load(ctx, argv, argc);
}
