attention_texts = configuration_data()
foreach macro, file : {'ATTENTION_SOURCE': 'attention.cu', 'ATTENTION_HEADER': 'attention_args.h'}
  attention_texts.set_quoted(macro, import('fs').read(file).replace('\n', '\\n'))
endforeach

model_sources = [
  files(
    'bench_model.c',
    'model_layers.c',
    'model_shape.c',
    'model_step.c',
  ),
  configure_file(output: 'attention_texts.h', configuration: attention_texts),
]
bench_sources = files(
  'bench.c',
  'bench_head.c',
  'bench_linear.c',
  'bench_moe.c',
  'bench_text.c',
  'bench_timer.c',
)
subdir('overhead')

# The library does not export its reader of config.json, so `bench model` compiles it again.
model_dep = declare_dependency(
  dependencies: [json, xxhash],
  include_directories: internal_includes,
  sources: model_sources + files(
    '../../lib/checkpoint/file.c',
    '../../lib/checkpoint/json_fields.c',
    '../../lib/checkpoint/json_limits.c',
    '../../lib/checkpoint/model.c',
    'model_errors.c',
  ),
)
