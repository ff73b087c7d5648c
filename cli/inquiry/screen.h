/* A whole-terminal view on stdout, which leaves the terminal as it found it. */
#ifndef CLI_INQUIRY_SCREEN_H
#define CLI_INQUIRY_SCREEN_H

#include <stdbool.h>
#include <stddef.h>

struct screen_size {
    size_t columns, lines; /* At least 1. */
};

bool screen_is_terminal(void);

/* Without a terminal there is no limit. */
struct screen_size screen_size(void);

void screen_enter(void);
void screen_leave(void);

/* Clears the screen. Returns the room for whole lines, each with its line end. */
struct screen_size screen_begin_frame(void);

/* Shows the frame until that time is up, or a key or a new size comes. False: the user quits. */
bool screen_await(int limit_ms);

#endif
