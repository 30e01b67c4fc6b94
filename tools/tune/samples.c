#include "tune/samples.h"

#include <stdlib.h>

// clang-format off
#define CASE_FIELDS(X) \
    X(problem.features) X(hardware.multiprocessors) X(hardware.block_bytes) \
    X(hardware.multiprocessor_bytes) \
    X(hardware.bytes_per_us) X(hardware.clusters[1]) X(hardware.clusters[2]) \
    X(hardware.clusters[3]) X(hardware.clusters[4]) X(hardware.clusters[5]) \
    X(hardware.clusters[6]) X(hardware.clusters[7]) X(hardware.clusters[8]) \
    X(problem.kind) X(problem.format.code_type) X(problem.format.group) \
    X(problem.format.scale_type) X(problem.format.zero_bits) X(problem.format.offset_type) \
    X(problem.format.shared_scales) \
    X(problem.k_tiles) X(problem.rows) X(problem.input_type) X(problem.fp8_input) X(problem.norm) X(problem.residual) \
    X(problem.gating) X(problem.output_type) X(problem.gather) X(problem.precise) X(problem.unsorted_input) X(problem.selection.slots) \
    X(problem.experts) X(problem.hit_rate) X(tokens) X(in_step)
#define CHOICE_FIELDS(X) \
    X(config.kernel_config.wgmma) X(config.kernel_config.tokens) X(config.kernel_config.tiles) \
    X(config.kernel_config.row_warps) X(config.kernel_config.k_slices) X(config.kernel_config.scale_sums) \
    X(config.kernel_config.fused) X(config.kernel_config.input_stages) X(config.kernel_config.blocks) \
    X(config.kernel_config.swapped) X(config.kernel_config.staged_store) X(config.split_k) X(config.blocks_per_sm) X(config.weight_stages) \
    X(config.input_stages) X(config.reduce_over_rings)
#define ALL_FIELDS(X) CASE_FIELDS(X) CHOICE_FIELDS(X) X(problem.selection.experts) X(mode) X(us)
// clang-format on

void write_sample(FILE *file, const struct sample *sample)
{
#define WRITE(field) fprintf(file, "%.8g ", (double)sample->field);
    ALL_FIELDS(WRITE)
    fputc('\n', file);
}

bool read_sample(FILE *file, struct sample *sample)
{
    char line[1024], *at = line, *last;
    *sample = (struct sample){0};
    if (!fgets(line, sizeof line, file))
        return false;
#define READ(field) last = at, sample->field = (__typeof__(sample->field))strtod(last, &at);
    ALL_FIELDS(READ)
    return at > last;
}

#define COMPARE(field) order = order ? order : (a->field > b->field) - (a->field < b->field);

int compare_cases(const struct sample *a, const struct sample *b)
{
    int order = 0;
    CASE_FIELDS(COMPARE)
    return order;
}

int compare_choices(const struct sample *a, const struct sample *b)
{
    int order = compare_cases(a, b);
    CHOICE_FIELDS(COMPARE)
    return order;
}
