# tests/fuzz/test_fuzz.py links these with clang's libFuzzer. This keeps them compiling and linted.
static_library('fuzz_targets', 'config.c', 'frame.c', 'segment.c', dependencies: config)
