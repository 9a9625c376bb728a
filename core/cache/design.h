/* All that is fixed when a cache is made. The public geometry cannot grow, and this can. */
#ifndef ATTN_DESIGN_H
#define ATTN_DESIGN_H

#include "core/base/base.h"

struct cache_design {
    attn_cache_geometry geometry;
    bool sketch; /* full pages keep one */
};

#endif
