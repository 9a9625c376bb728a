#include "suite.h"

#include "tensors.h"

int run_suite(const char *name, const struct named_file *files, size_t count)
{
    Suite *suite = suite_create(name);
    for (size_t i = 0; i < count; i++) {
        TCase *tests = tcase_create(files[i].name);
        tcase_set_timeout(tests, 600); /* against hangs only: emulators are slow */
        tcase_add_checked_fixture(tests, NULL, tensors_release);
        files[i].add(tests);
        suite_add_tcase(suite, tests);
    }
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    bool passed = srunner_ntests_run(runner) > 0 && srunner_ntests_failed(runner) == 0;
    srunner_free(runner);
    return !passed;
}
