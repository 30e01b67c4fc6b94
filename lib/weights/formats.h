#ifndef MC_FORMATS_H
#define MC_FORMATS_H

#include "weights/source.h"

#define GPTQ_WIDTHS (BIT(2) | BIT(3) | BIT(4) | BIT(8))
#define ALL_WIDTHS (GPTQ_WIDTHS | BIT(5) | BIT(6))

struct mc_format {
    const char *name; // NULL for an unknown format

    // Checks the format's own tensors, and fills in the source. Types that it leaves out of the
    // record's format are those of the tensors.
    mircuda_status (*read)(struct mc_source *source);
    unsigned widths; // 0 where the codes' type decides
    bool whole_groups, has_group_index, is_plain;
    int default_group;
};

struct mc_format mc_format_of(mircuda_format format);

#endif
