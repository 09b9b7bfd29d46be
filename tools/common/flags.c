/* Reads a command's flags, checks their values, and prints its --help. */
#include "cli.h"

#include <assert.h>
#include <ctype.h>
#include <embtier.h>
#include <getopt.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { FIRST_FLAG = 256, HELP_COLUMN = 22 };

/* Every whole number up to here is exact as a double. */
#define MAX_COUNT 9007199254740991.0

static bool is_group(const char *text)
{
    return (*text == ',' || *text == '_') && strspn(text + 1, "0123456789") == 3;
}

bool cli_parse_count(const char *text, double *count_out)
{
    char digits[64] = "";
    size_t length = 0;
    if (strlen(text) >= sizeof digits) return false;
    for (; *text; text++)
        if (!is_group(text)) digits[length++] = *text;
    if (length == 0 || !isdigit((unsigned char)digits[0])) return false;

    /* Turn a suffix into an exponent, so that strtod rounds only once and 4.1M is a whole
     * number. */
    static const char suffixes[] = "KMGT";
    const char *suffix = strchr(suffixes, toupper((unsigned char)digits[length - 1]));
    char number[sizeof digits + 8], *end;
    if (suffix) digits[length - 1] = '\0';
    snprintf(number, sizeof number, suffix ? "%se%d" : "%s", digits,
             suffix ? 3 * (int)(suffix - suffixes + 1) : 0);
    *count_out = strtod(number, &end);
    return *end == '\0' && *count_out == floor(*count_out);
}

static void set_count(const struct cli_flag *flag, const char *text)
{
    double count, max = flag->max > 0 ? flag->max : MAX_COUNT;
    if (!cli_parse_count(text, &count) || count < flag->min || count > max)
        cli_usage_error("--%s takes a whole number from %s to %s, not '%s'", flag->name,
                        cli_count((uint64_t)flag->min).text, cli_count((uint64_t)max).text, text);
    *flag->count = (uint64_t)count;
}

static void set_bytes(const struct cli_flag *flag, const char *text)
{
    if (embtier_parse_size(text, flag->bytes) != EMBTIER_OK)
        cli_usage_error("--%s: %s", flag->name, embtier_last_error());
    if ((double)*flag->bytes < flag->min)
        cli_usage_error("--%s %s is %s, but the least is %s", flag->name, text,
                        cli_bytes(*flag->bytes).text, cli_bytes((uint64_t)flag->min).text);
    if (flag->max > 0 && (double)*flag->bytes > flag->max)
        cli_usage_error("--%s %s is more than the limit, %s", flag->name, text,
                        cli_bytes((uint64_t)flag->max).text);
}

static void set_real(const struct cli_flag *flag, const char *text)
{
    char *end;
    *flag->real = strtod(text, &end);
    if (end == text || *end != '\0' || !isfinite(*flag->real))
        cli_usage_error("--%s takes a number such as 1.05, not '%s'", flag->name, text);
    if (*flag->real < flag->min)
        cli_usage_error("--%s must be at least %g, not %s", flag->name, flag->min, text);
    if (flag->max > 0 && *flag->real > flag->max)
        cli_usage_error("--%s must be at most %g, not %s", flag->name, flag->max, text);
}

static void set_choice(const struct cli_flag *flag, const char *text)
{
    char names[256] = "";
    for (int i = 0; flag->choices[i]; i++) {
        if (strcasecmp(text, flag->choices[i]) == 0) {
            *flag->choice = i;
            return;
        }
        size_t length = strlen(names);
        snprintf(names + length, sizeof names - length, "%s%s", i ? ", " : "", flag->choices[i]);
    }
    cli_usage_error("--%s takes one of %s; not '%s'", flag->name, names, text);
}

static void add_text(struct cli_texts *texts, const char *text)
{
    texts->items = cli_reallocate(texts->items, texts->count + 1, sizeof *texts->items);
    texts->items[texts->count++] = text;
}

static void set_flag(const struct cli_flag *flag, const char *text)
{
    if (flag->given) *flag->given = true;
    if (flag->on) *flag->on = true;
    if (flag->argument && *text == '\0') cli_usage_error("--%s needs a value", flag->name);
    if (flag->text) *flag->text = text;
    if (flag->texts) add_text(flag->texts, text);
    if (flag->count) set_count(flag, text);
    if (flag->bytes) set_bytes(flag, text);
    if (flag->real) set_real(flag, text);
    if (flag->choice) set_choice(flag, text);
}

/* Prints the flag's names as "a, b or c", starting in that column of its help. */
static void print_list(const struct cli_flag *flag, int column, int max_columns)
{
    const char *const *names = flag->listed ? flag->listed : flag->choices;
    for (size_t i = 0; names && names[i]; i++) {
        if (i > 0) {
            column += printf("%s", names[i + 1] ? "," : " or") + 1;
            if (max_columns && column + (int)strlen(names[i]) > max_columns) {
                printf("\n%*s", HELP_COLUMN, "");
                column = 0;
            } else {
                putchar(' ');
            }
        }
        bool is_default = flag->listed_default && strcmp(names[i], flag->listed_default) == 0;
        column += printf("%s%s", names[i], is_default ? " (default)" : "");
    }
}

static void print_flag(const struct cli_flag *flag, int list_columns)
{
    static const char placeholder[] = "{list}";
    int width = printf("  --%s %s", flag->name, flag->argument ? flag->argument : "");
    printf("%*s", width < HELP_COLUMN ? HELP_COLUMN - width : 1, "");
    for (const char *at = flag->help, *line = at; *at;) {
        if (strncmp(at, placeholder, strlen(placeholder)) == 0) {
            print_list(flag, (int)(at - line), list_columns);
            at += strlen(placeholder);
        } else if (*at == '\n') {
            printf("\n%*s", HELP_COLUMN, "");
            line = ++at;
        } else {
            putchar(*at++);
        }
    }
    putchar('\n');
}

static void print_help(const struct cli_usage *usage)
{
    printf("Usage: %s %s\n\n%s\n\nFlags:\n", cli_name, usage->synopsis, usage->about);
    for (const struct cli_flag *flag = usage->flags; flag && flag->name; flag++)
        print_flag(flag, usage->list_columns);
    print_flag(&(struct cli_flag){"json", .help = "print one JSON object"}, 0);
    print_flag(&(struct cli_flag){"help", .help = "print this"}, 0);
    printf("\nExamples:\n%s", usage->examples);
}

/* Rejects abbreviated flags. getopt accepts any unique prefix, but a flag added later could make it
 * ambiguous. */
static void refuse_prefix(char **argv, const char *name)
{
    const char *typed = argv[optarg == argv[optind - 1] ? optind - 2 : optind - 1];
    if (strcspn(typed + 2, "=") != strlen(name))
        cli_usage_error("'%s' is not a flag; write --%s in full", typed, name);
}

char **cli_parse(const struct cli_usage *usage, int argc, char **argv)
{
    struct option options[CLI_MAX_FLAGS + 3] = {{"help", no_argument, NULL, 'h'},
                                                {"json", no_argument, NULL, 'j'}};
    for (int i = 0; usage->flags && usage->flags[i].name; i++) {
        assert(i < CLI_MAX_FLAGS);
        int has_arg = usage->flags[i].argument ? required_argument : no_argument;
        options[i + 2] = (struct option){usage->flags[i].name, has_arg, NULL, FIRST_FLAG + i};
    }

    bool is_given[CLI_MAX_FLAGS] = {false};
    for (int code, at = -1; (code = getopt_long(argc, argv, ":h", options, &at)) != -1; at = -1) {
        if (at >= 0 && options[at].name) refuse_prefix(argv, options[at].name);
        if (code >= FIRST_FLAG && usage->flags) {
            const struct cli_flag *flag = &usage->flags[code - FIRST_FLAG];
            set_flag(flag, optarg ? optarg : "");
            if (is_given[code - FIRST_FLAG] && flag->argument && !flag->texts)
                cli_usage_error("--%s is given twice; give it once, with the value that you mean",
                                flag->name);
            is_given[code - FIRST_FLAG] = true;
            while (flag->takes_several && optind < argc &&
                   (*argv[optind] != '-' || !argv[optind][1]))
                set_flag(flag, argv[optind++]);
        } else if (code == 'j') {
            cli_json = true;
        } else if (code == 'h') {
            print_help(usage);
            exit(cli_finish(CLI_OK));
        } else if (code == ':') {
            cli_usage_error("%s needs a value", argv[optind - 1]);
        } else if (optopt > 0 && optopt < FIRST_FLAG && optopt != 'j' && optopt != 'h') {
            cli_usage_error("'-%c' is not a flag; flags begin with two dashes", optopt);
        } else {
            cli_usage_error("'%s' is not a flag", argv[optind - 1]);
        }
    }
    if (argc - optind > usage->operand_count && !usage->repeats_last)
        cli_usage_error("unexpected argument '%s'", argv[optind + usage->operand_count]);
    if (argc - optind < usage->operand_count - usage->optional_operands)
        cli_usage_error("an argument is missing: %s %s", cli_name, usage->synopsis);
    return argv + optind;
}
