tools_includes = include_directories('.')

subdir('reference')
subdir('verify')
subdir('examples')

# The tests of the command write their checkpoints with these two.
command_library = static_library('command', 'command/command.c', 'command/save.c',
                                 dependencies: reference_dep)
command_dep = declare_dependency(dependencies: trial_dep, link_with: command_library)

subdir('bench')
subdir('tune')

# The installed command finds the library from its own place, so the prefix can be moved.
to_prefix = '$ORIGIN'
foreach folder : get_option('bindir').split('/')
  to_prefix = to_prefix / '..'
endforeach

mircuda_command = executable(
  'mircuda',
  bench_sources,
  model_sources,
  files(
    'command/apply.c',
    'bench/bench_time.c',
    'command/check.c',
    'command/demo.c',
    'command/info.c',
    'command/inspect.c',
    'command/linears.c',
    'command/main.c',
    'command/tune.c',
    'command/warm.c',
  ),
  dependencies: command_dep,
  install: true,
  install_rpath: to_prefix / get_option('libdir'),
)
