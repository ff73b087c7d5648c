/* The text of stacks, from what py-spy and eu-stack print. */
#include <string.h>

#include "cli/lib/exec.h"
#include "tests/unit/unit.h"

#define TORCH "/env/lib/python3.12/site-packages/torch/nn/module.py"

static char frames[FRAMES_SIZE];

static void frames_add(json_t *list, int times, const char *name, const char *file)
{
    for (int i = 0; i < times; i++)
        json_array_append_new(
            list, json_pack("{s:s,s:s,s:i}", "name", name, "filename", file, "line", 3));
}

/* Frees the list. Another thread comes first, as py-spy has it. */
static void python_convert(json_t *list)
{
    json_t *other = json_array();
    frames_add(other, 1, "feed", "/home/data.py");
    json_t *threads = json_pack("[{s:s,s:o},{s:i,s:o}]", "thread_name", "loader", "frames", other,
                                "os_thread_id", 7, "frames", list);
    frames_of_python(threads, 7, frames);
    json_decref(threads);
}

static void own_line_expect(const char *expected)
{
    struct string line = string_format("%s", frames_own_line(frames));
    assert_string_equal(first_line(line.text), expected);
}

TEST(the_users_line_survives_a_deep_library)
{
    json_t *list = json_array();
    frames_add(list, 300, "_call_impl", TORCH);
    frames_add(list, 1, "step\n", "/home/train.py");
    python_convert(list);
    own_line_expect("step\\x0a (/home/train.py:3)");
    assert_non_null(strstr(frames, "_call_impl (.../torch/nn/module.py:3)\n... 292 more\nstep"));
    assert_string_equal(frames_first_thread_end(frames),
                        "Thread loader:\nfeed (/home/data.py:3)\n");
}

TEST(an_installed_program_still_comes_before_torch)
{
    json_t *list = json_array();
    frames_add(list, 1, "wait", "/usr/lib/python3.12/threading.py");
    frames_add(list, 1, "_call_impl", TORCH);
    frames_add(list, 1, "fit", "/env/lib/python3.12/site-packages/mine/fit.py");
    python_convert(list);
    own_line_expect("fit (.../mine/fit.py:3)");
}

TEST(native_frames_lose_their_addresses)
{
    frames_of_native("TID 5:\n"
                     "#0  0x00007f01 poll@@GLIBC_2.2.5 - /usr/lib/libc.so.6\n"
                     "    ../sysdeps/poll.c:29:10\n"
                     "#1  0x00007f02 - /opt/mpi/libmpi.so.40\n"
                     "#2  0x00007f03\n"
                     "#3  0x00005501 solve(int, int) - /home/solver\n"
                     "    /home/solver.cc:12:5\n"
                     "#4  0x00005502 main - /home/solver",
                     "/home/solver", frames);
    assert_string_equal(frames, "poll (.../libc.so.6)\n? (.../libmpi.so.40)\n? (.../?)\n"
                                "solve(int, int) (/home/solver.cc:12)\nmain (solver)\n");
    own_line_expect("solve(int, int) (/home/solver.cc:12)");
}

TEST(other_output_gives_no_frame)
{
    frames_of_native("#\n eu-stack: no frames", "", frames);
    assert_null(frames_own_line(frames));
    frames_of_python(NULL, 7, frames);
    assert_null(frames_own_line(frames));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_users_line_survives_a_deep_library),
        cmocka_unit_test(an_installed_program_still_comes_before_torch),
        cmocka_unit_test(native_frames_lose_their_addresses),
        cmocka_unit_test(other_output_gives_no_frame),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
