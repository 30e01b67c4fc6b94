// What the parts of the mock driver share.
#ifndef MC_MOCK_OBJECTS_H
#define MC_MOCK_OBJECTS_H

#include "mock.h"
#include "runtime/driver.h"
#include "runtime/numbers.h"

// Every function that the library asks for is implemented, with the library's signature.
// NOLINTNEXTLINE(bugprone-macro-parentheses): these are a declarator's parts
#define MOCK_DECLARE(name, since, parameters) cu_result mock_##name parameters;
CU_FUNCTIONS(MOCK_DECLARE)

enum {
    CU_INVALID_VALUE = 1,
    CU_NOT_INITIALIZED = 3,
    CU_STUB_LIBRARY = 34,
    CU_INVALID_IMAGE = 200,
    CU_INVALID_CONTEXT = 201,
    CU_INVALID_HANDLE = 400,
    CU_NOT_FOUND = 500,
    CU_NOT_READY = 600,
    CU_CAPTURE_UNSUPPORTED = 900,
    CU_CAPTURE_INVALIDATED = 901,
};

enum { GPUS = 2, MULTIPROCESSORS = 132, BLOCK_SHARED_BYTES = 227 << 10 };
#define TOTAL_BYTES ((size_t)80 << 30)

// The start of everything that a handle points at.
struct object {
    enum mock_kind kind;
    int gpu;
    struct object *next;
};
extern struct object *objects;

void *create_object(enum mock_kind kind, size_t bytes);
void destroy_object(void *object);
void *current_context(void);
int current_gpu(void);

// Succeeds for a live object of that kind in the current context.
cu_result check_handle(const char *function, const void *handle, enum mock_kind kind);
void report_misuse(const char *function, const char *rule);
#define MISUSE(function, rule, error) (report_misuse(function, rule), (error))

enum call_traits {
    NO_CONTEXT = 1,
    SPARED = 2, // fails only when asked to by name
    UNSAFE = 4, // spoils a capture that binds this thread
};
cu_result begin_call(const char *function, int traits);
void end_call(const cu_result *unused);

#define PASS(call)                                                                                 \
    do {                                                                                           \
        const cu_result passed = (call);                                                           \
        if (passed)                                                                                \
            return passed;                                                                         \
    } while (0)

// Opens every driver function, and holds the mock's one lock until that returns.
#define CALL(traits)                                                                               \
    __attribute__((cleanup(end_call))) const cu_result begun = begin_call(__func__, traits);       \
    PASS(begun)

#define RULE(condition) PASS((condition) ? 0 : MISUSE(__func__, #condition, CU_INVALID_VALUE))
#define HANDLE(handle, kind) PASS(check_handle(__func__, handle, kind))

// A copy, a fill (no `from`), or a kernel (no bytes).
struct work {
    void *to;
    const void *from;
    size_t bytes;
    unsigned char value;
    int further_us; // that it takes, beyond the first
};
cu_result enqueue(const char *function, void *stream, struct work work);
cu_result finish_stream(const char *function, void *stream);
void finish_all(void);
bool is_capturing(void *stream);

// Whether an unsafe call has just invalidated a capture.
bool spoils_capture(void);

#endif
