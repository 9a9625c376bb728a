#include "files.h"

int main(void)
{
    static const struct named_file files[] = {
        {"requests", request_tests}, {"replies", reply_tests}, {"openapi", openapi_tests}};
    return run_suite("proto", files, COUNT(files));
}
