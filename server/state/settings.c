#include "settings.h"

#include <ctype.h>
#include <err.h>
#include <getopt.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum type { TEXT, PATH, URL, NUMBER, BYTES, LEVEL, SWITCH, NAMES, URLS };

#define AT(member) offsetof(struct settings, member)
#define ANY        (INT64_C(1) << 60)

static const struct setting {
    const char *name;
    size_t offset;
    enum type type;
    const char *preset;
    int64_t least, most;
    const char *help;
} table[] = {
    {"host", AT(host), TEXT, "127.0.0.1", 0, 0, "address to listen on"},
    {"port", AT(port), NUMBER, "8080", 0, 65535, "port to listen on; 0 takes a free one"},
    {"socket", AT(socket), PATH, NULL, 0, 0, "also listen on this Unix socket"},
    {"threads", AT(threads), NUMBER, "0", 0, ATTN_MAX_THREADS,
     "compute threads; 0 follows affinity and cgroups"},
    {"backend", AT(backend), TEXT, "auto", 0, 0, "auto, amx, avx512, avx2, neon or openblas"},
    {"max-body", AT(max_body), BYTES, "32G", 1, ANY, "largest request body"},
    {"max-json", AT(max_json), BYTES, "64M", 1, INT32_MAX, "largest JSON body"},
    {"max-reply", AT(max_reply), BYTES, "32G", 1, ANY, "largest reply"},
    {"cache-memory", AT(cache_memory), BYTES, NULL, 1, ANY,
     "memory for all caches (default half of the container's)"},
    {"data-dir", AT(data_dir), PATH, NULL, 0, 0,
     "keep caches in this folder, through restarts and beyond memory"},
    {"data-limit", AT(data_limit), BYTES, NULL, 1 << 20, ANY, "most that the folder may hold"},
    {"store-url", AT(store_url), URL, NULL, 0, 0,
     "share saved caches through this S3-compatible bucket"},
    {"max-in-flight", AT(max_in_flight), BYTES, NULL, 1, ANY,
     "memory for all requests (default a quarter of the container's)"},
    {"max-gflop", AT(max_gflop), NUMBER, "300000", 1, ANY, "most work for one request"},
    {"max-queue", AT(max_queue), NUMBER, "256", 1, 1000000,
     "requests that may wait or compute at once"},
    {"max-connections", AT(max_connections), NUMBER, "1024", 1, 1000000, "open connections"},
    {"timeout-ms", AT(timeout_ms), NUMBER, "600000", 1, ANY,
     "deadline of a request that sets none"},
    {"idle-timeout-s", AT(idle_timeout_s), NUMBER, "120", 1, 1000000,
     "wait for a connection's next request"},
    {"transfer-timeout-s", AT(transfer_timeout_s), NUMBER, "30", 1, 1000000,
     "wait for a body or a reply to pass, plus 1 s a MiB"},
    {"drain-delay-s", AT(drain_delay_s), NUMBER, "0", 0, 1000000,
     "go on serving, unready, after SIGTERM"},
    {"drain-timeout-s", AT(drain_timeout_s), NUMBER, "30", 0, 1000000,
     "then wait for requests in flight"},
    {"api-key-file", AT(api_key_file), TEXT, NULL, 0, 0, "file that holds the bearer key"},
    {"api-key", AT(api_key), TEXT, NULL, 0, 0, "the key itself; as a flag, other users can see it"},
    {"tenants-file", AT(tenants_file), TEXT, NULL, 0, 0,
     "JSON file of tenants and their keys; SIGHUP reads it again"},
    {"allow-anonymous", AT(allow_anonymous), SWITCH, NULL, 0, 0,
     "listen beyond loopback with no key, and accept any Host"},
    {"allow-host", AT(allow_host), NAMES, NULL, 0, 0,
     "a further Host to accept with no key; may be repeated"},
    {"allow-origin", AT(allow_origin), URLS, NULL, 0, 0,
     "let this origin's web pages call the server; may be repeated"},
    {"tls-cert", AT(tls_cert), TEXT, NULL, 0, 0, "certificate chain file, in PEM"},
    {"tls-key", AT(tls_key), TEXT, NULL, 0, 0, "its private key file"},
    {"log", AT(log), LEVEL, "all", 0, 0, "requests to log: all, errors or none"},
};

/* 1 for no suffix; 1024 for K, KB, Ki or KiB, and so on; NaN for anything else. */
static double unit_of(const char *suffix)
{
    static const char prefixes[] = "KMGT";
    const char *prefix = *suffix ? strchr(prefixes, toupper((unsigned char)*suffix)) : NULL;
    const char *rest = prefix ? suffix + 1 : suffix;
    if (*rest && strcasecmp(rest, "B") != 0 &&
        !(prefix && (strcasecmp(rest, "iB") == 0 || strcmp(rest, "i") == 0)))
        return NAN;
    return prefix ? ldexp(1, 10 * (int)(prefix - prefixes + 1)) : 1;
}

double size_from_text(const char *text)
{
    char *end;
    double value = strtod(text, &end);
    return end == text ? NAN : floor(value * unit_of(end + strspn(end, " ")));
}

static int64_t read_level(const char *source, const char *text)
{
    static const char *const levels[] = {
        [LOG_ALL] = "all", [LOG_ERRORS] = "errors", [LOG_NONE] = "none"};
    for (size_t level = 0; level < COUNT(levels); level++)
        if (strcasecmp(text, levels[level]) == 0)
            return (int64_t)level;
    errx(USAGE_ERROR, "%s is '%s', but must be all, errors or none", source, text);
}

static bool read_switch(const char *source, const char *text)
{
    static const char *const words[] = {"0", "1", "false", "true", "no", "yes", "off", "on"};
    for (size_t i = 0; i < COUNT(words); i++)
        if (strcasecmp(text, words[i]) == 0)
            return i % 2;
    errx(USAGE_ERROR, "%s is '%s', but must be true or false", source, text);
}

/* Appends the items of `text`, which commas or white space separate. */
static void read_list(struct text_list *list, const char *source, const char *text)
{
    static const char separators[] = ", \t\r\n";
    text += strspn(text, separators);
    if (!*text)
        errx(USAGE_ERROR, "%s is empty", source);
    while (*text) {
        size_t length = strcspn(text, separators);
        const char **items = reallocarray(list->items, list->count + 1, sizeof *items);
        if (!items || !(items[list->count++] = strndup(text, length)))
            err(1, "%s", source);
        list->items = items;
        text += length + strspn(text + length, separators);
    }
}

/* `source` is the flag or the variable that gave the text. */
static void assign(struct settings *settings, const struct setting *setting, const char *source,
                   const char *text)
{
    void *place = (char *)settings + setting->offset;
    if (setting->type == TEXT || setting->type == PATH || setting->type == URL) {
        if (!*text)
            errx(USAGE_ERROR, "%s is empty", source);
        *(const char **)place = text;
        return;
    }
    if (setting->type == LEVEL) {
        *(int64_t *)place = read_level(source, text);
        return;
    }
    if (setting->type == SWITCH) {
        *(bool *)place = read_switch(source, text);
        return;
    }
    if (setting->type == NAMES || setting->type == URLS) {
        read_list(place, source, text);
        return;
    }
    char *end;
    double value = strtod(text, &end);
    value = setting->type == BYTES ? size_from_text(text) : *end ? NAN : value;
    if (end == text || value != floor(value) || value < (double)setting->least ||
        value > (double)setting->most)
        errx(USAGE_ERROR, "%s is '%s', but must be %s from %" PRId64 " to %" PRId64, source, text,
             setting->type == BYTES ? "a size such as 512M or 2G," : "a whole number",
             setting->least, setting->most);
    *(int64_t *)place = (int64_t)value;
}

static void print_help(void)
{
    static const char *const placeholders[] = {
        [TEXT] = "TEXT",   [PATH] = "PATH", [URL] = "URL",    [NUMBER] = "N", [BYTES] = "SIZE",
        [LEVEL] = "LEVEL", [SWITCH] = "",   [NAMES] = "NAME", [URLS] = "URL"};
    puts("Usage: attnd [OPTION]...\n"
         "Serve scaled dot-product attention over HTTP, with measured accuracy.\n\n"
         "Options:");
    for (const struct setting *setting = table; setting < table + COUNT(table); setting++) {
        char flag[48];
        snprintf(flag, sizeof flag, "--%s %s", setting->name, placeholders[setting->type]);
        printf("  %-24s%s", flag, setting->help);
        if (setting->preset)
            printf(" (default %s)", setting->preset);
        putchar('\n');
    }
    printf("  %-24s%s\n  %-24s%s\n", "--help", "print this and exit", "--version",
           "print the version and exit");
    puts("\nEach option is also an environment variable: --max-body is ATTND_MAX_BODY. A flag "
         "wins.\n"
         "There, a switch is true or false, and commas separate repeated values.\n"
         "A SIZE is in bytes, or ends in K, M, G or T for powers of 1024.");
}

static void read_environment(struct settings *settings, const struct setting *setting)
{
    char variable[48];
    snprintf(variable, sizeof variable, "ATTND_%s", setting->name);
    for (char *c = variable; *c; c++)
        *c = (char)(*c == '-' ? '_' : toupper(*c));
    const char *text = getenv(variable);
    /* Blank means unset, except for a key or a certificate, where that would open the door. */
    bool guards = setting->type == TEXT && !setting->preset;
    if (!text || (!*text && !guards))
        text = setting->preset;
    if (text)
        assign(settings, setting, variable, text);
}

void settings_read(struct settings *settings, int argc, char **argv)
{
    enum { FIRST_SETTING = 256 };
    struct option flags[COUNT(table) + 3] = {{"help", no_argument, NULL, 'h'},
                                             {"version", no_argument, NULL, 'V'}};
    bool given[COUNT(table)] = {0};
    for (size_t i = 0; i < COUNT(table); i++)
        flags[i + 2] = (struct option){
            table[i].name, table[i].type == SWITCH ? optional_argument : required_argument, NULL,
            FIRST_SETTING + (int)i};

    *settings = (struct settings){.max_in_flight = attn_host_memory() / 4};
    for (int flag; (flag = getopt_long_only(argc, argv, ":hV", flags, NULL)) != -1;) {
        if (flag == 'h') {
            print_help();
            exit(0);
        }
        if (flag == 'V') {
            puts("attnd " ATTN_VERSION);
            exit(0);
        }
        if (flag < FIRST_SETTING)
            errx(USAGE_ERROR, "%s %s; see --help", argv[optind - 1],
                 flag == ':' ? "needs a value" : "is not an option");
        const struct setting *setting = &table[flag - FIRST_SETTING];
        char source[48];
        snprintf(source, sizeof source, "--%s", setting->name);
        assign(settings, setting, source, optarg ? optarg : "true");
        given[flag - FIRST_SETTING] = true;
    }
    if (optind < argc)
        errx(USAGE_ERROR, "%s is not an option; see --help", argv[optind]);

    for (size_t i = 0; i < COUNT(table); i++)
        if (!given[i])
            read_environment(settings, &table[i]);
    if (!settings->data_dir && (settings->data_limit || settings->store_url))
        errx(USAGE_ERROR, "%s needs --data-dir",
             settings->store_url ? "--store-url" : "--data-limit");
}
