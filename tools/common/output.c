/* Prints messages, JSON and formatted numbers. Untrusted text never reaches a terminal
 * unescaped. */
#include "cli.h"

#include <embtier.h>
#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum { MESSAGE_BYTES = 8192 };

char cli_name[64];
bool cli_json;

static char first_failure[MESSAGE_BYTES];
static bool printed_json;

/* Returns the length of the UTF-8 character at text, or 0 if the bytes are invalid. */
static size_t character_bytes(const unsigned char *text)
{
    if (text[0] < 0x80) return 1;
    if (text[0] < 0xc2 || text[0] > 0xf4) return 0;
    size_t length = text[0] < 0xe0 ? 2 : text[0] < 0xf0 ? 3 : 4;
    uint32_t code = text[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80) return 0;
        code = code << 6 | (text[i] & 0x3fU);
    }
    bool overlong = code < (length == 2 ? 0x80 : length == 3 ? 0x800 : 0x10000);
    bool surrogate = code >= 0xd800 && code <= 0xdfff;
    return overlong || surrogate || code > 0x10ffff ? 0 : length;
}

static void print_escaped(FILE *stream, const char *text, bool keep_controls)
{
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        size_t length = character_bytes(at);
        bool control = *at < 0x20 || *at == 0x7f || (*at == 0xc2 && at[1] < 0xa0);
        if (length == 0 || (control && !keep_controls)) {
            fprintf(stream, "\\x%02x", *at++);
        } else {
            fwrite(at, 1, length, stream);
            at += length;
        }
    }
}

void cli_print_text(FILE *stream, const char *text)
{
    print_escaped(stream, text, false);
}

json_t *cli_json_text(const char *text)
{
    if (!text) return json_null();
    char *escaped = NULL;
    size_t length = 0;
    FILE *stream = open_memstream(&escaped, &length);
    if (!stream) return NULL;
    print_escaped(stream, text, true);
    json_t *string = fclose(stream) == 0 ? json_stringn(escaped, length) : NULL;
    free(escaped);
    return string;
}

json_t *cli_json_count(uint64_t count)
{
    return json_integer((json_int_t)count);
}

json_t *cli_json_object(const struct cli_field *fields)
{
    json_t *object = json_object();
    bool ok = true;
    for (; fields->name; fields++)
        ok &= json_object_set_new(object, fields->name, fields->value) == 0;
    if (ok) return object;
    json_decref(object);
    return NULL;
}

int cli_print_json(json_t *object)
{
    if (!object) return cli_fail("out of memory for the report");
    cli_progress_end();
    printed_json = true;
    json_dumpf(object, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(12));
    putchar('\n');
    json_decref(object);
    return CLI_OK;
}

static void print_message(bool failure, const char *format, va_list arguments)
{
    /* The server prints from several threads. */
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    char message[MESSAGE_BYTES];
    if (cli_interrupted()) return;
    vsnprintf(message, sizeof message, format, arguments);
    pthread_mutex_lock(&lock);
    if (failure && !first_failure[0]) memcpy(first_failure, message, strlen(message) + 1);
    cli_progress_end();
    fflush(stdout);
    fprintf(stderr, "%s: ", cli_name);
    cli_print_text(stderr, message);
    fputc('\n', stderr);
    pthread_mutex_unlock(&lock);
}

int cli_fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_message(true, format, arguments);
    va_end(arguments);
    return CLI_FAILED;
}

int cli_fail_engine(void)
{
    return cli_fail("%s", embtier_last_error());
}

bool cli_engine_ok(embtier_status status)
{
    if (status != EMBTIER_OK) cli_fail_engine();
    return status == EMBTIER_OK;
}

void cli_note(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_message(false, format, arguments);
    va_end(arguments);
}

void cli_usage_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_message(true, format, arguments);
    va_end(arguments);
    fprintf(stderr, "See '%s --help'.\n", cli_name);
    exit(CLI_USAGE);
}

void *cli_allocate(size_t count, size_t item_bytes)
{
    void *memory = calloc(count ? count : 1, item_bytes ? item_bytes : 1);
    if (!memory) exit(cli_finish(cli_fail("out of memory")));
    return memory;
}

void *cli_reallocate(void *items, size_t count, size_t item_bytes)
{
    void *memory = reallocarray(items, count, item_bytes);
    if (!memory) exit(cli_finish(cli_fail("out of memory")));
    return memory;
}

int cli_finish(int status)
{
    cli_progress_end();
    if (status == CLI_FAILED && cli_json && !printed_json && !cli_interrupted())
        cli_print_json(json_pack("{s:o}", "error", cli_json_text(first_failure)));
    if (fflush(stdout) != 0 || ferror(stdout))
        return cli_fail("cannot write to standard output: %s", strerror(errno));
    return status;
}

struct cli_number cli_count(uint64_t count)
{
    struct cli_number number = {{0}};
    char digits[24];
    int length = snprintf(digits, sizeof digits, "%" PRIu64, count);
    for (int i = 0, out = 0; i < length; i++) {
        if (i > 0 && (length - i) % 3 == 0) number.text[out++] = ',';
        number.text[out++] = digits[i];
    }
    return number;
}

struct cli_number cli_bytes(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    struct cli_number number;
    double value = (double)bytes;
    size_t unit = 0;
    for (; bytes >= 1024; bytes /= 1024, unit++) value /= 1024;
    snprintf(number.text, sizeof number.text, "%.*f %s", unit > 0, value, units[unit]);
    return number;
}

struct cli_list cli_join(const char *const *names, const char *conjunction)
{
    struct cli_list list = {{0}};
    for (size_t i = 0; names[i]; i++) {
        size_t used = strlen(list.text);
        if (i > 0 && !names[i + 1])
            snprintf(list.text + used, sizeof list.text - used, " %s %s", conjunction, names[i]);
        else
            snprintf(list.text + used, sizeof list.text - used, "%s%s", i ? ", " : "", names[i]);
    }
    return list;
}
