# Without -Dfuzz they are only compiled, which keeps them in step and under the linters.
fuzz_targets = static_library(
  'fuzz-targets',
  'batch.cpp',
  'parsers.cpp',
  dependencies: server,
  override_options: get_option('fuzz') ? {} : quick,
)
if get_option('fuzz')
  alias_target(
    'fuzzers',
    executable('fuzzer', link_whole: fuzz_targets, dependencies: server, link_args: '-fsanitize=fuzzer'),
  )
endif
