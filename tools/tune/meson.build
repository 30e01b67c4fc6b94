# These reach below the public API, so whatever uses them links the static library.
candidates_dep = declare_dependency(
  dependencies: [mircuda_internal_dep, trial_code_dep],
  link_with: static_library('candidates', 'candidates.c', dependencies: mircuda_internal_dep,
                            include_directories: tools_includes),
)

executable(
  'mircuda-plans',
  files('cases.c', 'fit.c', 'main.c', 'regret.c', 'samples.c', 'survey.c'),
  bench_sources,
  model_sources,
  dependencies: [json, candidates_dep],
  link_with: command_library,
)
