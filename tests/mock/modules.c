// The mock driver's modules and launches. A kernel's needs are read from its real CUBIN.
#include <elf.h>
#include <stdio.h>
#include <string.h>

#include "objects.h"

enum { MAX_FUNCTIONS = 16, RESERVED_SHARED_BYTES = 1024, UNASKED_SHARED_BYTES = 48 << 10 };

struct function {
    struct module *module;
    char symbol[64];
    int registers, static_bytes, dynamic_limit;
    bool large_clusters;
};

struct module {
    struct object object;
    int count;
    struct function functions[MAX_FUNCTIONS];
};

// NULL if there is no section called `prefix` + `symbol`.
static const Elf64_Shdr *find_section(const char *image, const char *prefix, const char *symbol)
{
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)image;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(image + header->e_shoff);
    const char *names = image + sections[header->e_shstrndx].sh_offset;
    char name[128];
    snprintf(name, sizeof name, "%s%s", prefix, symbol);
    for (int i = 0; i < header->e_shnum; i++)
        if (!strcmp(names + sections[i].sh_name, name))
            return &sections[i];
    return NULL;
}

// .nv.info holds a record of three words for each function's count of registers.
static int count_registers(const char *image, uint32_t symbol_index)
{
    const Elf64_Shdr *info = find_section(image, ".nv.info", "");
    const uint32_t record[] = {0x00082f04, symbol_index};
    const uint32_t *found = memmem(image + info->sh_offset, info->sh_size, record, sizeof record);
    return found ? (int)found[2] : 0;
}

cu_result mock_ModuleLoadData(void **handle, const void *data)
{
    CALL(UNSAFE);
    const char *image = data;
    if (memcmp(image, ELFMAG, SELFMAG) != 0)
        return MISUSE(__func__, "a CUBIN", CU_INVALID_IMAGE);
    const Elf64_Shdr *table = find_section(image, ".symtab", "");
    const Elf64_Sym *symbols = (const Elf64_Sym *)(image + table->sh_offset);
    const char *names = image + find_section(image, ".strtab", "")->sh_offset;
    struct module *module = *handle = create_object(MOCK_MODULE, sizeof *module);
    for (size_t i = 0; i < table->sh_size / sizeof *symbols && module->count < MAX_FUNCTIONS; i++) {
        if (symbols[i].st_info != ELF64_ST_INFO(STB_GLOBAL, STT_FUNC))
            continue;
        struct function *function = &module->functions[module->count++];
        function->module = module;
        snprintf(function->symbol, sizeof function->symbol, "%s", names + symbols[i].st_name);
        function->registers = count_registers(image, i);
        // From sm_90 on, the section begins with what the driver reserves.
        const Elf64_Shdr *shared = find_section(image, ".nv.shared.", function->symbol);
        const int reserved = mock.arch >= 90 ? RESERVED_SHARED_BYTES : 0;
        function->static_bytes = shared ? MAX((int)shared->sh_size - reserved, 0) : 0;
        function->dynamic_limit = UNASKED_SHARED_BYTES - function->static_bytes;
    }
    return CU_SUCCESS;
}

cu_result mock_ModuleUnload(void *module)
{
    CALL(UNSAFE | SPARED);
    HANDLE(module, MOCK_MODULE);
    destroy_object(module);
    return CU_SUCCESS;
}

cu_result mock_ModuleGetFunction(void **function, void *handle, const char *name)
{
    CALL(0);
    HANDLE(handle, MOCK_MODULE);
    struct module *module = handle;
    for (int i = 0; i < module->count; i++)
        if (!strcmp(module->functions[i].symbol, name)) {
            *function = &module->functions[i];
            return CU_SUCCESS;
        }
    return CU_NOT_FOUND;
}

#define FUNCTION_CALL                                                                              \
    CALL(0);                                                                                       \
    struct function *function = handle;                                                            \
    HANDLE(function ? function->module : NULL, MOCK_MODULE);                                       \
    RULE(function)

cu_result mock_FuncGetAttribute(int *value, int attribute, void *handle)
{
    FUNCTION_CALL;
    RULE(attribute == CU_FUNCTION_STATIC_SHARED_BYTES);
    *value = function->static_bytes;
    return CU_SUCCESS;
}

cu_result mock_FuncSetAttribute(void *handle, int attribute, int value)
{
    FUNCTION_CALL;
    if (attribute == CU_FUNCTION_MAX_DYNAMIC_SHARED_BYTES) {
        RULE(value >= 0 && value + function->static_bytes <= BLOCK_SHARED_BYTES);
        function->dynamic_limit = value;
    } else if (attribute == CU_FUNCTION_LARGE_CLUSTERS) {
        RULE(mock.arch >= 90);
        function->large_clusters = value;
    } else {
        RULE(attribute == CU_FUNCTION_SHARED_CARVEOUT && value >= -1 && value <= 100);
    }
    return CU_SUCCESS;
}

static int blocks_per_multiprocessor(const struct function *function,
                                     const struct mock_launch *launch)
{
    const int warps = (int)ceil_div(launch->block[0] * launch->block[1] * launch->block[2], 32);
    // Each of the four schedulers has 16384 registers, given to a warp in steps of 256.
    const int register_warps = 4 * (16384 / (int)round_up(MAX(function->registers, 1) * 32, 256));
    const int shared_bytes =
        (int)round_up(function->static_bytes + launch->shared_bytes + RESERVED_SHARED_BYTES, 128);
    const int by_warps = MIN(register_warps, 64) / warps;
    return MIN(MIN(by_warps, 32), (BLOCK_SHARED_BYTES + RESERVED_SHARED_BYTES) / shared_bytes);
}

static cu_result check_launch(const struct function *function,
                              const struct cu_launch_config *config, struct mock_launch *launch)
{
    *launch = (struct mock_launch){.shared_bytes = config->shared_bytes,
                                   .cluster = 1,
                                   .captured = is_capturing(config->stream),
                                   .stream = config->stream,
                                   .gpu = current_gpu()};
    memcpy(launch->symbol, function->symbol, sizeof launch->symbol);
    memcpy(launch->grid, config->grid, sizeof launch->grid);
    memcpy(launch->block, config->block, sizeof launch->block);
    for (unsigned i = 0; i < config->attribute_count; i++) {
        const struct cu_launch_attribute *attribute = &config->attributes[i];
        RULE(mock.arch >= 90);
        if (attribute->id == CU_LAUNCH_CLUSTER) {
            RULE(attribute->value[1] == 1 && attribute->value[2] == 1);
            launch->cluster = attribute->value[0];
        } else {
            RULE(attribute->id == CU_LAUNCH_PROGRAMMATIC);
            launch->chained = attribute->value[0];
        }
    }
    const unsigned *grid = launch->grid, *block = launch->block;
    const uint64_t threads = (uint64_t)block[0] * block[1] * block[2];
    RULE(grid[0] && grid[1] && grid[2] && threads >= 1 && threads <= 1024);
    RULE(grid[0] <= INT32_MAX && grid[1] <= UINT16_MAX && grid[2] <= UINT16_MAX);
    RULE(launch->cluster >= 1 && launch->cluster <= (function->large_clusters ? 16 : 8) &&
         grid[0] % launch->cluster == 0);
    RULE(launch->shared_bytes <= (unsigned)function->dynamic_limit);
    return CU_SUCCESS;
}

// A cluster lies within one GPC.
cu_result mock_OccupancyMaxActiveClusters(int *clusters, void *handle,
                                          const struct cu_launch_config *config)
{
    static const int gpcs[] = {16, 16, 16, 16, 16, 16, 18, 18};
    FUNCTION_CALL;
    struct mock_launch launch;
    PASS(check_launch(function, config, &launch));
    RULE(config->attribute_count && config->attributes[0].id == CU_LAUNCH_CLUSTER);
    *clusters = 0;
    for (size_t i = 0; i < COUNT_OF(gpcs); i++)
        *clusters += gpcs[i] * blocks_per_multiprocessor(function, &launch) / (int)launch.cluster;
    return CU_SUCCESS;
}

cu_result mock_LaunchKernelEx(const struct cu_launch_config *config, void *handle,
                              void **parameters, void **extra)
{
    FUNCTION_CALL;
    struct mock_launch launch;
    PASS(check_launch(function, config, &launch));
    RULE(parameters && !extra && blocks_per_multiprocessor(function, &launch) > 0);
    const unsigned shape = launch.shared_bytes / 128 + launch.block[0] + launch.grid[0];
    PASS(enqueue(__func__, config->stream,
                 (struct work){.further_us = mock.uneven ? (int)(shape % 23) : 0}));
    mock.launches++;
    mock.last_launch = launch;
    if (mock.on_launch)
        mock.on_launch(&launch, parameters[0]);
    return CU_SUCCESS;
}
