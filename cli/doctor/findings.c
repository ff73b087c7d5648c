#include "cli/doctor/findings.h"

#include <stdarg.h>

#include "cli/command.h"
#include "cli/print.h"

static const struct {
    const char *word;
    enum colour colour;
} grades[] = {
    [GRADE_OK] = { "ok", COLOUR_GREEN },
    [GRADE_SKIPPED] = { "skipped", COLOUR_NONE },
    [GRADE_WARNING] = { "warning", COLOUR_YELLOW },
    [GRADE_FAILED] = { "failed", COLOUR_RED },
};

void findings_add(struct findings *findings, const char *check, enum grade grade, const char *fix,
                  const char *format, ...)
{
    char text[PRINT_LINE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    findings->failures += grade == GRADE_FAILED;
    findings->warnings += grade == GRADE_WARNING;
    if (findings->checks) {
        json_array_append_new(findings->checks,
                              json_pack("{ss ss so ss?}", "check", check, "result",
                                        grades[grade].word, "text", text_json(text), "fix", fix));
        return;
    }
    char word[16];
    snprintf(word, sizeof word, "%-9s", grades[grade].word);
    print_coloured(grades[grade].colour, word);
    print_line(COLOUR_NONE, "%-17s %s", check, text);
    if (fix)
        print_line(COLOUR_NONE, "%26s fix: %s", "", fix);
    fflush(stdout);
}

int findings_finish(struct findings *findings)
{
    if (findings->checks) {
        print_json(
            json_pack("{sb so}", "is_healthy", !findings->failures, "checks", findings->checks));
    } else {
        putchar('\n');
        if (findings->failures)
            print_line(COLOUR_RED, "%d %s failed.", findings->failures,
                       findings->failures == 1 ? "check" : "checks");
        else
            print_line(COLOUR_GREEN, "Nothing failed%s.",
                       findings->warnings ? ", but see the warnings" : "");
    }
    return findings->failures ? EXIT_FAILED : EXIT_OK;
}
