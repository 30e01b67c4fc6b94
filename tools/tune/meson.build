# These reach below the public API, so whatever uses them links the static library.
candidates_dep = declare_dependency(
  dependencies: [mircuda_internal_dep, trial_code_dep],
  link_with: [command_library, static_library('candidates', 'cases.c', 'green_context.c',
                            dependencies: mircuda_internal_dep,
                            include_directories: tools_includes)],
)

executable(
  'mircuda-tune',
  files('fit.c', 'main.c', 'survey.c'),
  bench_sources,
  model_sources,
  dependencies: [json, candidates_dep],
)
