/* The test files of the core suite. */
#ifndef TESTS_CORE_FILES_H
#define TESTS_CORE_FILES_H

#include "tester.h"

test_file case_tests, random_tests, accuracy_tests, softmax_tests, engine_tests, host_tests,
    sparse_tests, cache_tests, cache_model_tests, kernel_tests, sharing_tests, sketch_tests,
    quantised_tests, transform_tests, block_tests, fp8_tests, int16_tests, api_tests;

#endif
