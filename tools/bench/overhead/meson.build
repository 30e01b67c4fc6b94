# It times the driver's part of a call, which is below the public API.
mircuda_overhead = executable(
  'mircuda-overhead',
  files('calls.c', 'first_use.c', 'loading.c', 'main.c'),
  dependencies: [mircuda_internal_dep, trial_code_dep],
  link_with: command_library,
)
