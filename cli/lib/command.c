/* Parsing a command's options and arguments. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/lib/cli.h"
#include "config/quantity.h"

static const struct command *current;

int command_run(const struct command *command, int argc, char **argv)
{
    current = command;
    return command->run(argc, argv);
}

void command_usage_error(const char *format, ...)
{
    char cause[PRINT_LINE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    print_stderr("%s; try 'muster %s --help'", cause, current->name);
    exit(EXIT_USAGE);
}

int command_option(int argc, char **argv, const char *letters, const struct option *options)
{
    int option = getopt_long(argc, argv, letters, options, NULL);
    const char *word = argv[optind - 1];
    if (option == 'h') {
        fputs(current->help, stdout);
        exit(print_finish(EXIT_OK));
    }
    if (option == ':')
        command_usage_error("%s needs a value", word);
    if (option == '?' && optopt && strncmp(word, "--", 2) != 0)
        command_usage_error("there is no option -%c", optopt);
    if (option == '?')
        command_usage_error("there is no option %s", word);
    return option;
}

int command_number(const char *option, const char *text, int least, int most)
{
    char *end;
    long number = strtol(text, &end, 10);
    if (end == text || *end || number < least || number > most)
        command_usage_error("%s takes a number from %d to %d, not '%s'", option, least, most, text);
    return (int)number;
}

uint64_t command_duration_ms(const char *option, const char *text, uint64_t least_ms,
                             uint64_t most_ms, const char *range)
{
    uint64_t duration_ms = 0;
    const char *error = quantity_parse(text, QUANTITY_MS, &duration_ms);
    if (error)
        command_usage_error("%s '%s' %s", option, text, error);
    if (duration_ms < least_ms || duration_ms > most_ms)
        command_usage_error("%s takes from %s, not '%s'", option, range, text);
    return duration_ms;
}

char *command_argument(int argc, char **argv)
{
    return optind < argc ? argv[optind++] : NULL;
}

void command_end(int argc, char **argv)
{
    if (optind < argc)
        command_usage_error("'%s' is one word too many", argv[optind]);
}
