#include "files.h"

int main(void)
{
    static const struct named_file files[] = {
        {"cases", case_tests},
        {"random", random_tests},
        {"accuracy", accuracy_tests},
        {"softmax", softmax_tests},
        {"engine", engine_tests},
        {"sparse", sparse_tests},
        {"cache", cache_tests},
        {"cache-model", cache_model_tests},
        {"kernels", kernel_tests},
        {"sharing", sharing_tests},
        {"sketch", sketch_tests},
        {"quantised", quantised_tests},
        {"api", api_tests},
        {"host", host_tests},
        {"transforms", transform_tests},
        {"blocks", block_tests},
        {"fp8", fp8_tests},
        {"int16", int16_tests},
    };
    return run_suite("core", files, COUNT(files));
}
