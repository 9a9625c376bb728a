#include "openapi.h"

__asm__(".pushsection .rodata\n"
        ".globl openapi_json\n"
        "openapi_json: .incbin \"proto/openapi.json\"\n"
        ".byte 0\n"
        ".popsection\n");
