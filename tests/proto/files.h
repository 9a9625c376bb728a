/* The test files of the proto suite. */
#ifndef TESTS_PROTO_FILES_H
#define TESTS_PROTO_FILES_H

#include "tests/suite.h"
#include "tests/tensors.h"

test_file request_tests, reply_tests, openapi_tests;

#endif
