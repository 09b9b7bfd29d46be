/* Picks a program's command from its first argument. */
#include "cli.h"

#include <embtier.h>
#include <string.h>

static void print_help(FILE *stream, const struct cli_program *program)
{
    fprintf(stream, "Usage: %s COMMAND [FLAGS]\n\n%s\n\nCommands:\n", program->name,
            program->summary);
    for (const struct cli_command *command = program->commands; command->name; command++)
        fprintf(stream, "  %-10s%s\n", command->name, command->summary);
    fprintf(stream, "\nExamples:\n%s\n", program->examples);
    fprintf(stream, "Each command has --help and --json. Exit status: 0, 1 for a failure, 2 for a "
                    "usage error.\n");
}

int cli_dispatch(const struct cli_program *program, int argc, char **argv)
{
    snprintf(cli_name, sizeof cli_name, "%s", program->name);
    if (argc < 2) {
        print_help(stderr, program);
        return CLI_USAGE;
    }
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0 ||
        strcmp(argv[1], "help") == 0) {
        print_help(stdout, program);
        return cli_finish(CLI_OK);
    }
    if (strcmp(argv[1], "--version") == 0) {
        printf("%s %s\n", program->name, embtier_version());
        return cli_finish(CLI_OK);
    }
    for (const struct cli_command *command = program->commands; command->name; command++) {
        if (strcmp(argv[1], command->name) != 0) continue;
        snprintf(cli_name, sizeof cli_name, "%s %s", program->name, command->name);
        return cli_finish(command->main(argc - 1, argv + 1));
    }
    cli_usage_error("'%s' is not a command", argv[1]);
}
