tools_includes = include_directories('.')

subdir('reference')
subdir('trial')

# The tests of the command write their checkpoints with these two.
command_helpers = files('command/command.c', 'command/save.c')

mircuda_command = executable(
  'mircuda',
  command_helpers,
  files(
    'command/apply.c',
    'command/bench.c',
    'command/bench_linear.c',
    'command/bench_timer.c',
    'command/check.c',
    'command/demo.c',
    'command/info.c',
    'command/inspect.c',
    'command/main.c',
    'command/warm.c',
  ),
  dependencies: trial_dep,
)
