tools_includes = include_directories('.')

subdir('reference')
subdir('trial')
subdir('examples')

# The tests of the command write their checkpoints with these two.
command_library = static_library('command', 'command/command.c', 'command/save.c',
                                 dependencies: reference_dep)
command_dep = declare_dependency(dependencies: trial_dep, link_with: command_library)

attention_texts = configuration_data()
foreach macro, file : {'ATTENTION_SOURCE': 'attention.cu', 'ATTENTION_HEADER': 'attention_args.h'}
  attention_texts.set_quoted(macro, import('fs').read('command' / file).replace('\n', '\\n'))
endforeach

model_sources = [
  files(
    'command/bench_model.c',
    'command/model_layers.c',
    'command/model_shape.c',
    'command/model_step.c',
  ),
  configure_file(output: 'attention_texts.h', configuration: attention_texts),
]
bench_sources = files(
  'command/bench.c',
  'command/bench_head.c',
  'command/bench_linear.c',
  'command/bench_moe.c',
  'command/bench_text.c',
  'command/bench_timer.c',
)
subdir('plans')
subdir('overhead')

# The library does not export its reader of config.json, so `bench model` compiles it again.
model_dep = declare_dependency(
  dependencies: [json, xxhash],
  include_directories: internal_includes,
  sources: model_sources + files(
    '../lib/checkpoint/file.c',
    '../lib/checkpoint/json_fields.c',
    '../lib/checkpoint/json_limits.c',
    '../lib/checkpoint/model.c',
    'command/model_errors.c',
  ),
)

# The installed command finds the library from its own place, so the prefix can be moved.
to_prefix = '$ORIGIN'
foreach folder : get_option('bindir').split('/')
  to_prefix = to_prefix / '..'
endforeach

mircuda_command = executable(
  'mircuda',
  bench_sources,
  files(
    'command/apply.c',
    'command/bench_time.c',
    'command/check.c',
    'command/demo.c',
    'command/info.c',
    'command/inspect.c',
    'command/main.c',
    'command/warm.c',
  ),
  dependencies: [command_dep, model_dep],
  install: true,
  install_rpath: to_prefix / get_option('libdir'),
)
