#include "credentials.h"

#include "storage/base/common.h"

#include <fcntl.h>
#include <jansson.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define FILE_RENEWAL_NS    (60 * SECOND_NS)
#define EXPIRY_MARGIN_NS   (300 * SECOND_NS)
#define PROCESS_TIMEOUT_NS (60 * SECOND_NS)

const char *aws_variable(const char *name)
{
    const char *text = getenv(name);
    return text && *text ? text : NULL;
}

int64_t parse_timestamp(const char *text)
{
    struct tm time = {0};
    const char *zone = text ? strptime(text, "%Y-%m-%dT%H:%M:%S", &time) : NULL;
    if (!zone || !strptime(zone + strspn(zone, ".0123456789"), "%z", &time))
        return 0;
    int64_t offset = time.tm_gmtoff;
    return timegm(&time) - offset;
}

/* ---- Profiles ---- */

static char *trim(char *text)
{
    text += strspn(text, " \t\xef\xbb\xbf"); /* with any byte order mark */
    for (char *end = text + strlen(text); end > text && strchr(" \t\r\n", end[-1]);)
        *--end = '\0';
    return text;
}

/* Sets `values[i]`, which the caller frees, for each of the NULL-ended `keys` that the profile has.
 */
static void read_profile(const char *variable, const char *name, const char *const keys[],
                         char *values[])
{
    const char *profile = aws_variable("AWS_PROFILE") ? aws_variable("AWS_PROFILE") : "default";
    char path[PATH_MAX], *line = NULL;
    snprintf(path, sizeof path, "%s/.aws/%s", aws_variable("HOME") ? aws_variable("HOME") : "",
             name);
    FILE *file = fopen(aws_variable(variable) ? aws_variable(variable) : path, "re");
    bool inside = false;
    for (size_t size = 0; file && getline(&line, &size, file) > 0;) {
        char *rest = trim(line);
        if (*rest == '[') {
            rest += strncmp(rest, "[profile ", strlen("[profile ")) == 0 ? strlen("[profile ") : 1;
            inside = strcmp(trim(strsep(&rest, "]")), profile) == 0;
            continue;
        }
        const char *key = trim(strsep(&rest, "="));
        for (size_t i = 0; inside && rest && keys[i]; i++)
            if (!values[i] && strcasecmp(key, keys[i]) == 0)
                values[i] = strdup(trim(rest));
    }
    free(line);
    if (file)
        fclose(file);
}

static void read_profiles(const char *const keys[], char *values[])
{
    read_profile("AWS_SHARED_CREDENTIALS_FILE", "credentials", keys, values);
    read_profile("AWS_CONFIG_FILE", "config", keys, values);
}

bool profile_setting(const char *key, char *value, size_t size)
{
    char *found = NULL;
    read_profiles((const char *[]){key, NULL}, &found);
    bool fits = found && (size_t)snprintf(value, size, "%s", found) < size;
    free(found);
    return fits;
}

/* ---- Sources ---- */

static attn_status take(struct credentials *to, const char *key_id, const char *secret,
                        const char *token, const char *source, attn_error *error)
{
    token = token ? token : "";
    if (!key_id || !secret)
        return attn_fail(error, ATTN_DENIED, "store-url",
                         "%s must give both an access key id and a secret access key", source);
    if (strlen(key_id) >= sizeof to->key_id || strlen(secret) >= sizeof to->secret ||
        strlen(token) >= sizeof to->token || strpbrk(token, "\r\n"))
        return attn_fail(error, ATTN_DENIED, "store-url",
                         "%s gives a key or a token that is too long, or has several lines",
                         source);
    memcpy(to->key_id, key_id, strlen(key_id) + 1);
    memcpy(to->secret, secret, strlen(secret) + 1);
    memcpy(to->token, token, strlen(token) + 1);
    return ATTN_OK;
}

/* Returns the size of its output, or -1 if it fails, says too much or takes too long. */
static ssize_t run_command(const char *command, char *output, size_t size, struct control *control)
{
    int ends[2], exit_status = -1;
    pid_t child;
    posix_spawn_file_actions_t actions;
    if (pipe2(ends, O_CLOEXEC) != 0)
        return -1;
    posix_spawn_file_actions_init(&actions);
    bool started = posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO) == 0 &&
                   posix_spawn(&child, "/bin/sh", &actions, NULL,
                               (char *[]){"sh", "-c", (char *)command, NULL}, environ) == 0;
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    ssize_t filled = 0, got = 1;
    for (int64_t until = now_ns() + PROCESS_TIMEOUT_NS;
         started && got > 0 && now_ns() < until && control_proceed(control, now_ns());)
        if (poll(&(struct pollfd){ends[0], .events = POLLIN}, 1, 100) > 0)
            filled += got = read(ends[0], output + filled, size - (size_t)filled);
    close(ends[0]);
    if (started && got != 0)
        kill(child, SIGKILL);
    if (started)
        waitpid(child, &exit_status, 0);
    return exit_status == 0 && got == 0 ? filled : -1;
}

static const char *member(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

static attn_status ask_process(struct credential_source *source, const char *command,
                               struct control *control, attn_error *error)
{
    char output[2 * sizeof(struct credentials)];
    ssize_t size = run_command(command, output, sizeof output, control);
    if (control->status != ATTN_OK)
        return control_explain(control, control->status, error);
    if (size < 0)
        return attn_fail(error, ATTN_DENIED, "store-url",
                         "the profile's credential_process failed");
    json_t *reply = json_loadb(output, (size_t)size, 0, NULL);
    attn_status status =
        take(&source->current, member(reply, "AccessKeyId"), member(reply, "SecretAccessKey"),
             member(reply, "SessionToken"), "the JSON from credential_process", error);
    int64_t expiry_s = min64(parse_timestamp(member(reply, "Expiration")), INT64_C(1) << 32);
    json_decref(reply);
    TRY(status);
    source->expires_ns = expiry_s > 0 ? monotonic_of(expiry_s * SECOND_NS) : INT64_MAX;
    source->renew_ns =
        source->expires_ns - min64(EXPIRY_MARGIN_NS, max64(source->expires_ns - now_ns(), 0) / 2);
    return ATTN_OK;
}

static attn_status renew(struct credential_source *source, struct control *control,
                         attn_error *error)
{
    static const char *const keys[] = {"aws_access_key_id", "aws_secret_access_key",
                                       "aws_session_token", "credential_process", NULL};
    const char *key_id = aws_variable("AWS_ACCESS_KEY_ID"),
               *secret = aws_variable("AWS_SECRET_ACCESS_KEY");
    char *values[COUNT(keys)] = {0};
    attn_status status = ATTN_OK;
    source->renew_ns = now_ns() + FILE_RENEWAL_NS;
    if (key_id || secret)
        return take(&source->current, key_id, secret, aws_variable("AWS_SESSION_TOKEN"),
                    "the environment", error);
    read_profiles(keys, values);
    if (values[0] || values[1])
        status = take(&source->current, values[0], values[1], values[2], "the AWS profile", error);
    else if (values[3])
        status = ask_process(source, values[3], control, error);
    else if (aws_variable("AWS_PROFILE"))
        status =
            attn_fail(error, ATTN_DENIED, "store-url",
                      "AWS_PROFILE names a profile with neither keys nor a credential_process");
    for (size_t i = 0; i < COUNT(values); i++)
        free(values[i]);
    return status;
}

attn_status credentials_get(struct credential_source *source, bool refused,
                            struct credentials *credentials, struct control *control,
                            attn_error *error)
{
    TRY(io_lock_take(&source->lock, control, error));
    const struct credentials *current = &source->current;
    refused = refused && strcmp(credentials->token, current->token) == 0 &&
              strcmp(credentials->secret, current->secret) == 0;
    attn_status status =
        refused || now_ns() >= source->renew_ns ? renew(source, control, error) : ATTN_OK;
    if (status != ATTN_OK && !refused && now_ns() < source->expires_ns)
        status = ATTN_OK; /* the old ones still serve */
    else if (status != ATTN_OK)
        source->renew_ns = 0;
    *credentials = *current;
    io_lock_release(&source->lock);
    return status;
}
