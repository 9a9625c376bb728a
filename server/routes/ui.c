/* The status page: the files of server/ui, joined into one document. It holds no data, and so needs
 * no key. Its policy lets just this style and this script run, and reach nothing but this server.
 */
#include "routes.h"

#include <nettle/base64.h>
#include <nettle/sha2.h>
#include <pthread.h>
#include <stdio.h>

// clang-format off
__asm__(".pushsection .rodata\n"
        "ui_page:       .incbin \"server/ui/page.html\"\n"
        "               .ascii \"<style>\"\n"
        "ui_style:      .incbin \"server/ui/page.css\"\n"
        "ui_style_end:  .ascii \"</style><script type=module>\"\n"
        "ui_script:     .incbin \"server/ui/format.js\"\n"
        "               .incbin \"server/ui/plot.js\"\n"
        "               .incbin \"server/ui/page.js\"\n"
        "ui_script_end: .ascii \"</script>\\n\"\n"
        "ui_page_end:\n"
        ".popsection\n");
// clang-format on

__attribute__((visibility("hidden"))) extern const char ui_page[], ui_page_end[], ui_style[],
    ui_style_end[], ui_script[], ui_script_end[];

static size_t distance(const char *start, const char *end)
{
    return (uintptr_t)end - (uintptr_t)start;
}

struct hash {
    char base64[BASE64_ENCODE_RAW_LENGTH(SHA256_DIGEST_SIZE) + 1];
};

static struct hash hash_of(const char *start, const char *end)
{
    struct sha256_ctx context;
    uint8_t digest[SHA256_DIGEST_SIZE];
    sha256_init(&context);
    sha256_update(&context, distance(start, end), (const uint8_t *)start);
    sha256_digest(&context, sizeof digest, digest);
    struct hash hash = {0};
    base64_encode_raw(hash.base64, sizeof digest, digest);
    return hash;
}

static char policy[512];

static void write_policy(void)
{
    struct hash script = hash_of(ui_script, ui_script_end), style = hash_of(ui_style, ui_style_end);
    snprintf(policy, sizeof policy,
             "default-src 'none'; script-src 'sha256-%s'; style-src 'sha256-%s'; "
             "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
             "frame-ancestors 'none'; require-trusted-types-for 'script'",
             script.base64, style.base64);
}

attn_status serve_ui(struct exchange *exchange)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, write_policy);
    exchange->content_policy = policy;
    exchange->invocation.reply.body =
        (struct bytes){(char *)ui_page, distance(ui_page, ui_page_end)};
    exchange->invocation.reply.media_type = "text/html; charset=utf-8";
    return ATTN_OK;
}
