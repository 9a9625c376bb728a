/* What the check suites share. */
#ifndef TESTS_SUITE_H
#define TESTS_SUITE_H

#include "core/base/base.h"

#include <check.h>

/* Each test file defines one of these, which adds its tests. */
typedef void test_file(TCase *tests);

struct named_file {
    const char *name;
    test_file *add;
};

/* Runs them all, and returns the process's exit status. CK_RUN_CASE=name picks one. */
int run_suite(const char *name, const struct named_file *files, size_t count);

/* `call` gives an attn_status, and fills `error` if it fails. */
#define assert_ok(call, error) ck_assert_msg((call) == ATTN_OK, "%s", (error).message)

#define assert_contains(text, part) ck_assert_msg(strstr(text, part), "'%s' lacks '%s'", text, part)

#endif
