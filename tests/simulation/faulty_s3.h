/* Stands in for storage/bucket/s3.c. Its requests fail, lose their replies, are sent twice, and
 * land long after their sender has given up. */
#ifndef SIMULATION_FAULTY_S3_H
#define SIMULATION_FAULTY_S3_H

#include "storage/bucket/s3.h"
#include "world.h"

struct stored {
    char key[sizeof((struct s3_entry *)0)->key];
    struct object object;
    int64_t modified_s;
};

extern struct faulty_s3 {
    double fault_rate;
    bool deletes_conditionally;
    bool cut_off[REPLICAS];
    int64_t failed_ns[REPLICAS]; /* when a request of the replica last failed */
    struct stored objects[512];  /* by key */
    int count;
    void (*on_write)(const struct stored *stored);
} store;

void s3_reset(void);

const struct stored *s3_find(const char *key);

/* Lets one of the delayed writes land. False if there is none. */
bool s3_land_a_write(void);

#endif
