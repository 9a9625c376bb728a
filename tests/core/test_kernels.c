#include "files.h"
void kernel_tests(TCase *t){(void)t;}
