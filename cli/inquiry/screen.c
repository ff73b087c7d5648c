#include "cli/inquiry/screen.h"

#include <poll.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <termios.h>
#include <unistd.h>

/* The second screen, with no cursor and no wrapping; and back. */
#define ENTER "\033[?1049h\033[?25l\033[?7l"
#define LEAVE "\033[?7h\033[?25h\033[?1049l"
#define CLEAR "\033[H\033[J"

static struct termios terminal_before;
static sigset_t mask_before;
static int keys = -1, signals = -1;

bool screen_is_terminal(void)
{
    const char *terminal = getenv("TERM");
    return terminal && strcmp(terminal, "dumb") != 0 && isatty(STDOUT_FILENO);
}

struct screen_size screen_size(void)
{
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) < 0)
        return (struct screen_size){ SIZE_MAX, SIZE_MAX };
    return (struct screen_size){ size.ws_col ? size.ws_col : 80U, size.ws_row ? size.ws_row : 24U };
}

void screen_enter(void)
{
    static char whole_frame[1 << 16]; /* One write for each, or it flickers. */
    setvbuf(stdout, whole_frame, _IOFBF, sizeof whole_frame);

    static const int awaited[] = { SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH };
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < sizeof awaited / sizeof *awaited; i++)
        sigaddset(&set, awaited[i]);
    signals = signalfd(-1, &set, SFD_CLOEXEC);
    sigprocmask(SIG_BLOCK, signals < 0 ? NULL : &set, &mask_before);

    keys = tcgetattr(STDIN_FILENO, &terminal_before) == 0 ? STDIN_FILENO : -1;
    struct termios unbuffered = terminal_before;
    unbuffered.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    unbuffered.c_cc[VMIN] = 1;
    tcsetattr(keys, TCSANOW, &unbuffered);
    fputs(ENTER, stdout);
}

void screen_leave(void)
{
    fputs(LEAVE, stdout);
    fflush(stdout);
    tcsetattr(keys, TCSANOW, &terminal_before);
    close(signals);
    sigprocmask(SIG_SETMASK, &mask_before, NULL);
}

struct screen_size screen_begin_frame(void)
{
    struct screen_size room = screen_size();
    room.lines -= room.lines > 1; /* A line end on the last would scroll. */
    fputs(CLEAR, stdout);
    return room;
}

bool screen_await(int limit_ms)
{
    struct pollfd events[] = { { signals, POLLIN, 0 }, { keys, POLLIN, 0 } };
    struct signalfd_siginfo signal;
    char key;
    if (fflush(stdout) != 0)
        return false;
    poll(events, 2, limit_ms);
    if (events[1].revents)
        return read(keys, &key, 1) == 1 && key != 'q' && key != 'Q';
    if (!events[0].revents || read(signals, &signal, sizeof signal) != sizeof signal)
        return true;
    if (signal.ssi_signo == SIGTSTP) {
        screen_leave();
        raise(SIGTSTP);
        screen_enter();
    }
    return signal.ssi_signo == SIGWINCH || signal.ssi_signo == SIGTSTP;
}
