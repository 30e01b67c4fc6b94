// Compiled kernels and tuning's winners on disk: one checksummed file per key, published by rename,
// without locks.
#ifndef MC_DISK_CACHE_H
#define MC_DISK_CACHE_H

#include "jit/compiler.h"

enum mc_entry_kind { MC_KERNEL, MC_WINNERS };

struct mc_key {
    uint64_t low, high;
    enum mc_entry_kind kind;
};

enum mc_lookup { MC_FOUND, MC_ABSENT, MC_UNUSABLE };

// `folder` is NULL for the default one. An entry of another compiler is absent, unless `compiler`
// is 0. MC_UNUSABLE and a failed write leave their reason in mircuda_last_error().
enum mc_lookup mc_disk_read(const char *folder, struct mc_key key, uint64_t compiler,
                            struct mc_bytes *contents);
mircuda_status mc_disk_write(const char *folder, struct mc_key key, uint64_t compiler,
                             struct mc_bytes contents);

// Every entry of that kind.
mircuda_status mc_disk_remove(const char *folder, enum mc_entry_kind kind);

#endif
